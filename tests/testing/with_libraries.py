"""A correct app on common libraries, and the same with leaks. It runs in a process of its own."""

import http.server
import logging.handlers
import threading

import django
import flask
import httpx
import redis
import requests
import sqlalchemy as sa
from django.conf import settings
from django.db import connection
from opentelemetry.sdk.trace import TracerProvider, export
from sqlalchemy import orm

from ringfence.errors import IsolationError
from ringfence.testing import check_isolation


class Base(orm.DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "note"
    owner: orm.Mapped[str] = orm.mapped_column(primary_key=True)
    document: orm.Mapped[str]
    tags: orm.Mapped[list["Tag"]] = orm.relationship()


class Tag(Base):
    __tablename__ = "tag"
    owner: orm.Mapped[str] = orm.mapped_column(sa.ForeignKey("note.owner"), primary_key=True)


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(204)
        self.send_header("x-path", self.path)
        self.end_headers()


engine = sa.create_engine("sqlite:///notes.db")
Base.metadata.create_all(engine)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
threading.Thread(target=server.serve_forever, daemon=True).start()
client, session = httpx.Client(trust_env=False), requests.Session()
session.trust_env = False
store, rows = redis.Redis(), []  # It never connects.
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}
settings.configure(DEBUG=True, DATABASES={"default": database})
django.setup()
log, site, tracing = logging.getLogger("app"), flask.Flask("app"), TracerProvider()
log.addHandler(logging.handlers.MemoryHandler(1000))
tracing.add_span_processor(export.BatchSpanProcessor(export.SpanExporter()))
site.add_url_rule("/<name>", "page", lambda name: flask.render_template_string("{{ a }}", a=name))


def correct(ctx):
    log.warning("Serving %s", ctx.owner)
    with tracing.get_tracer("app").start_as_current_span("work", attributes={"who": ctx.owner}):
        with orm.Session(engine) as db:
            db.add(Note(owner=ctx.owner, document=ctx.document, tags=[Tag()]))
            db.commit()
            tags = orm.subqueryload(Note.tags.and_(Tag.owner == ctx.owner))
            note = db.scalars(sa.select(Note).where(Note.owner == ctx.owner).options(tags)).one()
            row = db.execute(sa.select(Note.owner == ctx.owner)).first()
        with connection.cursor() as cursor:
            cursor.execute("SELECT %s", [ctx.owner])
    url = f"http://127.0.0.1:{server.server_port}/{ctx.document}"
    page = site.test_client().get(f"/{ctx.owner}").text
    return note, row, client.get(url), session.get(url), page


def leaky(ctx):
    client.headers["x-user"] = session.cookies["user"] = ctx.owner
    site.config["USER"] = settings.USER = ctx.owner
    store.connection_pool.connection_kwargs["username"] = ctx.owner
    with engine.connect() as db:
        rows.extend(db.execute(sa.select(Note.owner, sa.literal(ctx.owner))))


if __name__ == "__main__":
    check_isolation(correct, requests=3)
    try:
        check_isolation(leaky, requests=2)
    except IsolationError as error:
        print(error)

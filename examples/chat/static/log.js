// The conversation: the stored messages, and then the run that is under way.

import { $, make, url, write } from "./page.js";

const scroll = $("scroll");
let pinned = true; // The reader is at the end, and new text keeps them there.

function used(name, error) {
  if (error === undefined) return { kind: "tool", text: `Using ${name}…` };
  if (error === null) return { kind: "tool", text: `Used ${name}` };
  return { kind: "failed", text: `${name} failed: ${error}` };
}

export function stored({ messages, failed }) {
  const found = messages.flatMap(({ role, text, cut, tools, errors }, at) => {
    const answered = role === "assistant" && !cut && !tools.length;
    const next = messages[at + 1];
    const mark = !answered && (next ? next.role === "user" : !failed);
    return [
      text && { kind: role, text },
      ...tools.map((name, n) => used(name, errors[n])),
      mark && { kind: "failed", text: cut ? "This answer was cut short." : "No answer was given." },
    ].filter(Boolean);
  });
  return failed ? [...found, { kind: "failed", text: failed.message }] : found;
}

// A new source replays the run from its start. After a lost connection, the browser resumes it.
export function follow(run, heard) {
  const source = new EventSource(url(`runs/${run.id}/events`));
  const entries = [{ kind: "user", text: run.prompt }];
  const live = { id: run.id, source, entries, heardAt: Date.now() };
  const handlers = {
    text({ text }) {
      if (entries.at(-1).kind !== "assistant") entries.push({ kind: "assistant", text: "" });
      entries.at(-1).text += text;
    },
    // The reply is asked for again, as after a crash, so what was shown of it goes.
    reset: () => entries.at(-1).kind === "assistant" && entries.pop(),
    tool_call: ({ call }) => entries.push({ ...used(call.name), open: call.id }),
    tool_result({ call, text, is_error }) {
      entries[entries.findIndex((e) => e.open === call.id)] = used(call.name, is_error ? text : null);
    },
    reasoning() {},
    approval() {},
    done() {
      live.done = true;
      source.close();
    },
  };
  for (const [type, handle] of Object.entries(handlers))
    source.addEventListener(type, ({ data }) => {
      handle(JSON.parse(data));
      live.heardAt = Date.now();
      heard(type);
    });
  return live;
}

// It changes only the lines that differ, so a selection stays, and nothing is read aloud twice.
export function draw(entries) {
  const log = $("log");
  entries.forEach(({ kind, text }, at) => {
    const line = log.children[at] ?? log.appendChild(make("p", { dir: "auto" }));
    line.className = kind;
    const old = line.firstChild;
    text = text.trimEnd();
    if (old && text.startsWith(old.data)) text === old.data || old.appendData(text.slice(old.length));
    else write(line, text);
  });
  while (log.children.length > entries.length) log.lastChild.remove();
}

// Runs `change`, and stays at the end unless the reader has scrolled away from it.
export function keepPlace(change) {
  if (scroll.offsetParent) scroll.onscroll(); // Its event may still be on the way.
  change();
  if (pinned) toEnd();
}

export function toEnd() {
  scroll.scrollTop = scroll.scrollHeight;
  scroll.onscroll();
}

scroll.onscroll = () => {
  pinned = scroll.scrollHeight - scroll.scrollTop - scroll.clientHeight < 24;
  $("latest").hidden = pinned;
};
$("latest").onclick = toEnd;
new ResizeObserver(() => pinned && toEnd()).observe(scroll);

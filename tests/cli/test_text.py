import codecs
import gzip
import io
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.cli.files.text import NotTextError, decode
from ringfence.errors import UsageError

NOTE = "# Café\n\nTeh price is 5 € \u2013 “net”.\nEnd\n"
FORMS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"", "utf-16-le"),
    (b"", "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (b"", "cp1252"),
]


def edited(data, find, replace, encoding=None):
    text = decode(data, encoding)
    assert find in text.plain
    return text.encode(text.settled(text.plain.replace(find, replace)))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "codec"), FORMS)
def test_every_form_reads_the_same_and_is_kept(mark, codec, end):
    def saved(text):
        return mark + text.replace("\n", end).encode(codec)

    assert decode(saved(NOTE)).plain == NOTE
    assert edited(saved(NOTE), "Teh", "Thé\nnew") == saved(NOTE.replace("Teh", "Thé\nnew"))


@pytest.mark.parametrize(
    ("before", "find", "replace", "after"),
    [
        (b"a\r\nb\nc\rd\r\n", "b", "B", b"a\r\nB\nc\rd\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "A\nB\nC", b"A\r\nB\nC\r\n"),
        (b"a\r\nb\r\n", "a", "x\r\ny", b"x\r\ny\r\nb\r\n"),
        (b"a\nb\n", "a", "x\r\ny", b"x\ny\nb\n"),
        (b"a\r\nb\n", "a", "top\na", b"top\r\na\r\nb\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a", "a", "a\nb", b"a\nb"),
        (b"", "", "new\n", b"new\n"),
        (b"gone\n", "gone\n", "", b""),
        (codecs.BOM_UTF8, "", "new", codecs.BOM_UTF8 + b"new"),
        # Excel's rows end in CRLF, and the lines inside its cells in LF.
        (b'1,"a\nb\nc"\r\n', 'c"\n', 'c"\n2,d\n', b'1,"a\nb\nc"\r\n2,d\r\n'),
        (b'1,"a\nb"\r\n', "a\n", "a\nmore\n", b'1,"a\nmore\nb"\r\n'),
        (b'1,"a\nb"\r\n2,c\r\n', '1,"a\nb"\n2,c', '2,c\n1,"a\nb"', b'2,c\r\n1,"a\nb"\r\n'),
        (b'"a\nb"\r\n2,c\r\n', "c", '"c\nd"', b'"a\nb"\r\n2,"c\nd"\r\n'),
        (b'"a\nb"\r\n2,c\r\n', "c", 'c"', b'"a\nb"\r\n2,c"\r\n'),
        (b'"a\nb"\r\nc\rd\r\n', "c", "C", b'"a\nb"\r\nC\rd\r\n'),
        (b'"a"\r\nb\r\n', "a", "a\nc", b'"a\r\nc"\r\nb\r\n'),
        (b"a\rb\n\nc\n", "b\n", "", b"a\r\r\nc\n"),
        (b"a\x0cb\xe2\x80\xa8c\r\n\x1a", "c", "C", b"a\x0cb\xe2\x80\xa8C\r\n\x1a"),
        # The last line ends as it did, unless that is all that was asked for.
        (b"teh", "teh", "the\n", b"the"),
        (b"teh\r\n", "teh\n", "the", b"the\r\n"),
        (b"a\r\nb", "b", "b\n", b"a\r\nb\r\n"),
        (b"a\n", "a\n", "a", b"a"),
        # Bytes that are not text stay, even on a line that is edited.
        (b"teh \x81 caf\xe9\n", "teh", "the", b"the \x81 caf\xe9\n"),
        (b"\xc3\xa9\xc3\xa9 teh \xff teh\n", "teh", "the", b"\xc3\xa9\xc3\xa9 the \xff the\n"),
        (b"id,name\n1,teh padded name\0\n", "teh", "the", b"id,name\n1,the padded name\0\n"),
        (b"1,teh caf\xe9 au lait\0\n22\n", "teh", "the", b"1,the caf\xe9 au lait\0\n22\n"),
        (b"1,teh fixed-width name\0\n" * 2, "teh", "the", b"1,the fixed-width name\0\n" * 2),
        (b"\xff\xfea\0\x00\xd8 \0", "a", "b", b"\xff\xfeb\0\x00\xd8 \0"),
    ],
)
def test_bytes_outside_the_edit_stay(before, find, replace, after):
    assert edited(before, find, replace) == after


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("cp1251", "имя;город\nИван Петров;Москва\nМария Иванова;Новосибирск\n"),  # noqa: RUF001
        ("cp932", "名前,住所\n山田太郎,東京都の新宿区です\nさくら,これはテストです\n"),
        ("gb18030", "姓名,城市\n张三,我们在北京的公司工作\n李四,这是一个中文的测试文件\n"),
        ("cp932", "id,name\n1,山田\n2,佐藤\n"),
        ("cp949", "id,name\n1,김철수\n2,이영희\n"),
        ("cp1252", "# Café\n————————\nPrice: €€€€\n"),
        ("cp1252", "größer, ação, «élève», naïve…\n"),
        ("cp1252", "El niño come mañana\n"),
        ("cp1252", "Señor Muñoz, España\n"),
        ("cp1252", "Price: £5\n"),
        ("cp1252", "naïve résumé\n"),
        ("cp1252", "20 °C ± 2\n"),
        ("cp1252", "Perché è così\n"),
        ("cp1252", "Où est la forêt ? Ça va.\n"),
        ("cp1252", "½ cup, ¼ tsp, 180°, 5 cm³\n"),
        ("cp1252", "id,name,city\n1,Niccolò,Málaga\n2,Søren,Köln\n3,Simões,Forlì\n"),
        ("cp1252", "Þetta er góður dagur\n"),
        ("cp1250", "Dzień dobry, dziękuję za wiadomość.\n"),
        ("cp1250", "Proszę o odpowiedź\n"),
        ("cp1250", "imię;miasto\nMichał;Kraków\n"),
        ("cp1254", "Teşekkür ederim, yarın görüşürüz.\n"),  # noqa: RUF001
        ("cp1250", "jméno;město\nJiří Dvořák;Plzeň\n"),
        ("cp1250", "Zażółć gęślą jaźń. Mieszkam w Łodzi.\n"),
        ("cp1254", "ad;şehir\nAyşe Yılmaz;İstanbul\nÇağrı Öztürk;Muğla\n"),  # noqa: RUF001
        ("cp1253", "Καλημέρα κόσμε, τι κάνεις σήμερα;\n"),
        ("cp1255", "שלום עולם, מה שלומך היום\n"),
        ("cp1256", "مرحبا بالعالم كيف حالك اليوم\n"),
        ("cp874", "สวัสดีครับ วันนี้อากาศดี\n"),
        ("cp950", "姓名,城市\n張三,我們在台北的公司工作\n"),
        ("cp932", "名前,場所\n山田太郎,東京都の新宿区です\nさくら,C:\\これはテストです\n"),
        ("cp1250", "MZDA;jméno;město\n5;Jiří Dvořák;Plzeň\n"),
        ("cp1251", "1,Order shipped\n" * 2000 + "2,Иван Петров живёт в Москве\n"),
        ("cp1252", "1,Order shipped\n" * 2000 + "2,café crème\n"),
        ("cp1252", "id,name,status\n" + "1,Order shipped to us\n" * 50 + "À bientôt, Hélène\n"),
        ("cp1250", "id,name,status\n" + "1,Order shipped\n" * 50 + "2,Jiří Dvořák;Plzeň\n"),
        ("cp1252", "\x1b[31mcafé\x1b[0m crème\n"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_legacy_encoding_is_guessed_and_marked_so(codec, text):
    found = decode(text.encode(codec))
    assert (found.plain, found.guessed) == (text, True)


@pytest.mark.parametrize(
    "data",
    [
        b"plain\n",
        b"plain\n" * 50_000 + "é".encode(),
        "é, à ".encode() + b"\xff",
        b"\x1b[31mred\x1b[0m\n",
        b"\x1b$B$3$s\x1b(B\n",
        b"BMI,height\n",
        b'<meta charset="koi8-r">',
        b"1,fixed-width name, padded\0\n",
    ],
    ids=range(8),
)
def test_what_can_be_utf8_is_that_and_no_guess(data):
    found = decode(data)
    assert (found.encoding, found.guessed) == ("utf-8", False)


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, как дела\n", "名前,住所\n山田太郎,東京都の新宿区です\n"])
def test_utf16_with_no_mark_in_other_scripts(codec, text):
    assert decode(text.encode(codec)).plain == text


@pytest.mark.parametrize("named", [None, "cp932"])
def test_a_character_with_two_codes_keeps_the_files_own(named):
    def saved(text):  # As Windows saves this surname, where Python would not.
        return text.encode("cp932").replace(b"\xee\xe0", b"\xfb\xfc")

    text = "名前,住所\r\n髙橋,東京都の新宿区です\r\n"
    assert edited(saved(text), "東京都", "髙島", named) == saved(text.replace("東京都", "髙島"))


def test_a_named_encoding_is_for_files_that_are_not_unicode():
    assert decode("Łódź".encode("cp1250"), "cp1250").plain == "Łódź"
    assert decode("Łódź".encode(), "cp1250").plain == "Łódź"
    assert decode("Łódź".encode("utf-16"), "cp1250").plain == "Łódź"
    assert decode("谢伟张".encode("gbk"), "gbk").plain == "谢伟张"  # Most of it is valid UTF-8.
    assert decode(b"Lodz", "utf-8-sig").plain == "Lodz"
    assert edited(b"Lodz", "Lodz", "Łódź", "cp1250") == "Łódź".encode("cp1250")


@pytest.mark.parametrize(
    ("data", "replace", "encoding", "says"),
    [
        (b"caf\xe9 x", "\u2192", "cp1252", r"U\+2192.*cp1252 cannot hold"),
        (b"x", "\udce9", None, r"U\+DCE9"),
        (b"x", "\0", None, r"U\+0000"),
        (b"x", "\xa5", "shift_jis", r"U\+00A5"),
        (b"x \x81 caf\xe9", "\ufffd y \ufffd", "cp1252", "would lose them"),
    ],
)
def test_an_edit_that_the_file_cannot_hold_is_refused(data, replace, encoding, says):
    with pytest.raises(UsageError, match=says):
        edited(data, "x", replace, encoding)


@pytest.mark.parametrize(
    ("data", "named"),
    [(b"\xff\xfea\0b", None), (b"ab", "utf-16"), (b"\xfb\xfc\xee\xe0", "cp932")],
)
def test_a_file_that_could_not_be_written_back_is_refused(data, named):
    with pytest.raises(UsageError, match="not valid"):
        decode(data, named)


def archive():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        info = tarfile.TarInfo("a.txt")
        info.size = 500_000
        tar.addfile(info, io.BytesIO(b"text\n" * 100_000))
    return data.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"abc\0def",
        b"\0\1\2\3",
        b"\1\0\2\0\3\0",
        b"\1\2\xff\xfe",
        bytes(64),
        gzip.compress(b"text", mtime=0),
        random.Random(0).randbytes(4000),
        archive(),
        b"%PDF-1.3\n%\x93\x8c\x8b\x9e\n1 0 obj\n",
    ],
    ids=range(10),
)
def test_binary_data_is_not_text(data):
    with pytest.raises(NotTextError, match="binary"):
        decode(data)


PIECES = [b"a", b"bc ", b"\r", b"\n", b"\r\n", b"\xc3\xa9", b"\x81", b"\xe9", b"\0", b"\xff\xfe"]


@given(st.binary() | st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join))
def test_any_bytes_are_refused_or_come_back_unchanged(data):
    try:
        text = decode(data)
    except UsageError:
        return
    assert text.encode(text.plain) == data


@given(st.text("ab é\r\n", max_size=30), st.text("abc \r\n", max_size=30))
def test_what_is_written_reads_back_as_what_was_meant(old, new):
    text = decode(old.encode())
    meant = text.settled(new)
    assert decode(text.encode(meant)).plain == meant


def test_symbols_do_not_swap_the_byte_order_of_unmarked_utf16():
    text = (
        'name,date,amount,note\n"87 ℃, 48 µm, 6 ㎡, № 84",2024-01-05,1200.50,'
        '"we recieve it, café"\nZoë,2024-02-11,7.25,"two\nlines"\n'
    )
    assert decode(text.encode("utf-16-le")).plain == text

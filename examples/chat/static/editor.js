// The document. Other people's edits are merged into the typing, around the caret.

import { changes, lines, merge } from "./merge.js";
import { $, action, api, recall, remember, write } from "./page.js";

const box = $("content");
let base; // The stored version on which the typing builds.
let clash; // A newer version that waits for the user's choice.
let saving, composing, drafts;

const typed = (doc) => ({ ...doc, content: doc.content.replace(/\r\n?/g, "\n") }); // As a textarea has it.
export const unsaved = () => Object.keys(drafts ?? {});

function update() {
  const dirty = box.value !== base.content;
  if (dirty) drafts[base.id] = { base, text: box.value };
  else delete drafts[base.id];
  remember("drafts", drafts);
  write($("title"), base.title);
  write($("version"), dirty ? "not saved" : `version ${base.version}`);
  $("save").disabled = !dirty || Boolean(clash);
  $("conflict").hidden = !clash;
}

export function show(doc, keep) {
  if (saving || composing) return; // The next refresh brings it again.
  doc = typed(doc);
  drafts ??= recall("drafts") ?? {};
  if (doc.id !== base?.id) {
    base = drafts[doc.id]?.base ?? doc;
    box.value = drafts[doc.id]?.text ?? doc.content;
    clash = null;
  }
  if (doc.version > base.version) {
    const { text, clashes } = merge(base.content, box.value, doc.content, keep);
    clash = clashes.length && !keep ? doc : null;
    if (clash) write($("theirs"), clashes.map((part) => part || "(deleted)\n").join("…\n"));
    else {
      const old = lines(box.value), offset = (line) => old.slice(0, line).join("").length;
      for (const change of changes(old, lines(text)).reverse())
        box.setRangeText(change.text, offset(change.from), offset(change.to), "preserve");
      base = doc;
    }
  }
  update();
}

// Typing in a document that has been deleted becomes a new document.
export async function rescue(listed) {
  const id = unsaved().find((id) => !listed.some((doc) => doc.id === id));
  if (!id || saving) return;
  const { base: { title }, text } = drafts[id];
  saving = api("POST", "documents", { title: `${title} (your typing)`, content: text });
  const doc = await saving.finally(() => (saving = null));
  delete drafts[id];
  if (id === base.id) base = doc;
  update();
  return doc;
}

export async function save() {
  while (saving) await saving.catch(() => {});
  while (!clash && box.value !== base.content) {
    const { id, version } = base;
    saving = api("PUT", `documents/${id}`, { content: box.value, version });
    try {
      base = await saving.finally(() => (saving = null));
      return update();
    } catch (error) {
      if (error.status !== 409) throw error;
      const { document } = await api("GET", "state", { document: id });
      if (base.id !== id || document.id !== id || composing) return;
      show(document);
    }
  }
}

box.oninput = update;
box.addEventListener("compositionstart", () => (composing = true));
box.addEventListener("compositionend", () => (composing = false));
$("save").onclick = action(save);
box.onkeydown = (event) => {
  if ((event.ctrlKey || event.metaKey) && event.key === "s") $("save").onclick(event);
};
for (const button of $("conflict").querySelectorAll("button"))
  button.onclick = action(async () => {
    show(clash, button.value);
    box.focus();
    await save();
  });

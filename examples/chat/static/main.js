// The page shows the server's state. It asks for it after each change, and every two seconds.

import * as editor from "./editor.js";
import * as log from "./log.js";
import { $, action, api, fill, make, recall, remember, tab, write } from "./page.js";

const STATUSES = { queued: "working", running: "working", waiting: "needs you" };
const otherTabs = new BroadcastChannel("chat");
const newId = () => `t${Date.now()}${Math.random().toString(36).slice(2, 10)}`; // They sort by age.
let view, state, live, sending, unsent, drawing, stale;
let asked = 0, applied = 0;

async function refresh() {
  if (stale) return;
  const ticket = ++asked, wanted = view;
  try {
    const fresh = await api("GET", "state", wanted);
    if (ticket < applied || wanted !== view || stale) return; // An answer that came late.
    applied = ticket;
    write($("offline"), "");
    if (!tab.user) {
      tab.user = fresh.user;
      $("prompt").value = recall("prompt") ?? "";
      view = recall("view") ?? {};
      if (view.chat) return await refresh();
    }
    const moved = fresh.chat !== state?.chat;
    const switched = !moved && fresh.ended && fresh.ended.id !== state.ended?.id && openedAnother(fresh);
    state = fresh;
    Object.assign(view, { chat: state.chat, document: state.document.id });
    remember("view", view);
    editor.show(state.document);
    listen();
    draw();
    if (moved) log.toEnd();
    // The page goes where the agent went, unless the user is typing in this document.
    if (switched && document.activeElement !== $("content")) await open({ document: fresh.ended.document });
    const rescued = await editor.rescue(state.documents);
    if (rescued) await open({ document: rescued.id });
  } catch (error) {
    if (error.status !== 401) write($("offline"), error.message);
    else if (!tab.user) $("sign-in").hidden = false;
    else {
      stale = true;
      live?.source.close();
      write($("why-stale"), error.message);
      $("desk").hidden = $("account").hidden = $("offline").hidden = true;
      $("stale").hidden = false;
    }
  }
}

function openedAnother({ messages }) {
  const last = messages.slice(messages.findLastIndex(({ role }) => role === "user"));
  return last.some(({ tools }) => tools.includes("create_document") || tools.includes("open_document"));
}

// A hidden tab lets its stream go, since a browser has only six connections to a server.
function listen() {
  const broken = live?.source.readyState === EventSource.CLOSED && !live.done;
  if (live?.id === state.run?.id && !broken) return;
  live?.source.close();
  live = state.run && !document.hidden ? log.follow(state.run, heard) : null;
}

function heard(type) {
  drawing ??= requestAnimationFrame(draw);
  if (["tool_result", "approval", "done"].includes(type)) refresh();
}

function draw() {
  drawing = null;
  const { run, failed, spent, limit } = state, pending = run?.pending ?? [];
  $("sign-in").hidden = true;
  $("desk").hidden = $("account").hidden = Boolean(stale);
  write($("user"), tab.user);
  write($("topic"), state.chats.find(({ id }) => id === state.chat)?.title ?? "New chat");

  const chats = state.chats.map((chat) => ({ ...chat, note: STATUSES[chat.status] }));
  const documents = state.documents.map((doc) =>
    ({ ...doc, note: editor.unsaved().includes(doc.id) && "not saved" }));
  list("chats", chats, state.chat, (id) => open({ chat: id, document: "" }, "chat"));
  list("documents", documents, state.document.id, (id) => open({ document: id }, "editor"));

  const dollars = (n) => `$${n.toFixed(4).replace(/0{1,2}$/, "")}`;
  const cap = limit.cost === null ? "" : ` of ${dollars(limit.cost)}`;
  write($("cost"), spent.cost === null ? "no known price" : dollars(spent.cost) + cap);
  write($("tokens"), `${spent.tokens.toLocaleString()} of ${limit.tokens.toLocaleString()} tokens`);
  $("meter").value = Math.min(1, Math.max(spent.tokens / limit.tokens || 0, cap && spent.cost / limit.cost || 0));

  log.keepPlace(() => {
    const prompt = run?.prompt ?? sending;
    log.draw([...log.stored(state), ...(live?.entries ?? (prompt ? [{ kind: "user", text: prompt }] : []))]);
    fill($("approvals"), pending, (call) => approval(run, call));
    const slow = Date.now() - live?.heardAt > 10_000;
    const working = slow ? "The answer is slow in coming. Wait, or stop it and try again." : "Working…";
    write($("working"), prompt && !pending.length ? working : "");
    $("log").ariaBusy = Boolean(run) && !pending.length; // A screen reader waits for the whole answer.
    $("retry").hidden = !failed || Boolean(prompt);
    $("send").disabled = Boolean(prompt);
    $("stop").hidden = !run;
  });
}

function list(id, items, current, choose) {
  fill($(id), items.map((item) => ({ ...item, current: item.id === current })), (item) => {
    const properties = { ariaCurrent: item.current, title: item.title, onclick: () => choose(item.id) };
    return make("li", {}, make("button", properties, make("span", {}, item.title), make("small", {}, item.note || "")));
  });
}

function approval(run, { id, name, arguments: values }) {
  const button = (label, approve) => make("button", {
    className: approve ? "main" : "",
    onclick: action(() => api("POST", `runs/${run.id}/decisions`, { call: id, approve })),
  }, label);
  const details = Object.entries(values).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
  return make("div", { className: "notice" },
    make("strong", {}, `Allow ${name}?`),
    make("pre", {}, details.join("\n")),
    make("div", { className: "row" }, button("Approve", true), button("Deny", false)));
}

function open(change, pane) {
  view = { ...view, ...change };
  if (pane) turnTo(pane);
  return refresh();
}

function turnTo(pane) {
  $("desk").dataset.pane = pane;
  for (const button of $("panes").children) button.ariaPressed = button.dataset.pane === pane;
}

async function send(prompt) {
  const { chat, document } = view;
  // After a lost reply the same message keeps its id, so that it cannot start two runs.
  if (unsent?.prompt !== prompt || unsent.chat !== chat) unsent = { id: newId(), prompt, chat };
  sending = prompt;
  draw();
  log.toEnd();
  try {
    await editor.save(); // The agent should read what the user sees.
    await api("POST", "runs", { ...unsent, document });
    unsent = null;
    await refresh();
  } catch (error) {
    if (error.status === 409) error.message = "The agent is still working. Wait for it, or stop it.";
    throw error;
  } finally {
    sending = null;
    draw();
  }
}

$("ask").onsubmit = action(async () => {
  const box = $("prompt"), prompt = box.value.trim();
  box.focus();
  if (!prompt || $("send").disabled) return;
  box.value = "";
  try {
    await send(prompt);
  } catch (error) {
    box.value = [prompt, box.value].filter(Boolean).join("\n");
    throw error;
  } finally {
    box.oninput();
  }
});
$("prompt").oninput = () => remember("prompt", $("prompt").value);
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("ask").onsubmit(event);
};
$("retry").onclick = action(() => send(state.failed.prompt));
$("stop").onclick = action(() => api("DELETE", `runs/${state.run.id}`));
$("new-chat").onclick = () => {
  open({ chat: newId() }, "chat");
  $("prompt").focus();
};
$("new-document").onsubmit = action(async () => {
  const { id } = await api("POST", "documents", { title: $("new-title").value.trim() || "Untitled" });
  $("new-title").value = "";
  await open({ document: id }, "editor");
});
$("sign-in").onsubmit = action(() => api("POST", "sign-in", { name: $("name").value }));
$("sign-out").onclick = action(async () => {
  if (editor.unsaved().length && !confirm("Sign out, and drop the typing that is not saved?")) return;
  await api("POST", "sign-out");
  stale = true;
  otherTabs.postMessage("changed");
  for (const name of ["drafts", "prompt", "view"]) remember(name, null);
  location.reload();
});
$("reload").onclick = () => location.reload();
for (const button of $("panes").children) button.onclick = () => turnTo(button.dataset.pane);

addEventListener("beforeunload", (event) => !stale && editor.unsaved().length && event.preventDefault());
addEventListener("changed", () => {
  otherTabs.postMessage("changed");
  refresh();
});
otherTabs.onmessage = refresh;
document.onvisibilitychange = () => (document.hidden ? live?.source.close() : refresh());
for (;;) {
  if (!document.hidden || !asked) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 2000));
}

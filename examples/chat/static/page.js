// What the other scripts share: requests, errors, and typing that outlives a reload.

export const $ = (id) => document.getElementById(id);
export const tab = { user: undefined }; // Whom this tab shows. It is set once.
export const url = (path, query) =>
  `/api/${path}?${new URLSearchParams({ ...query, ...(tab.user && { user: tab.user }) })}`;

export async function api(method, path, data) {
  let response, reply;
  try {
    response = await fetch(url(path, method === "GET" && data), {
      method,
      headers: { "Content-Type": "application/json" },
      body: method === "GET" ? null : JSON.stringify(data),
      signal: AbortSignal.timeout(15_000),
    });
    reply = await response.json();
  } catch {
    const why = response ? `The server failed (${response.status}).` : "The server is not answering.";
    throw new Error(`${why} Your typing is kept. Try again in a moment.`);
  }
  if (response.ok) return reply;
  throw Object.assign(new Error(reply.detail[0].msg ?? reply.detail), { status: response.status });
}

// A handler that ignores a second click until the first is done, and shows what went wrong.
export function action(work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy || event.detail > 1) return;
    busy = true;
    write($("problem"), "");
    try {
      await work(event);
    } catch (error) {
      if (error.status !== 401) write($("problem"), error.message);
    }
    busy = false;
    dispatchEvent(new Event("changed"));
  };
}

// Never innerHTML: neither a user's text nor a model's is markup.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Rebuilds a list only when it has changed, so that a refresh takes no one's focus or click.
export function fill(node, items, build) {
  const key = JSON.stringify(items);
  if (node.key === key) return;
  const focused = [...node.querySelectorAll("button")].indexOf(document.activeElement);
  node.key = key;
  node.replaceChildren(...items.map(build));
  node.querySelectorAll("button")[focused]?.focus();
}

export const recall = (name) => JSON.parse(sessionStorage.getItem(`${tab.user}/${name}`));

export function remember(name, value) {
  try {
    sessionStorage.setItem(`${tab.user}/${name}`, JSON.stringify(value));
  } catch {
    // It is too large to store. The browser still asks before the tab is left.
  }
}

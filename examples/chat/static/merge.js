// A three-way merge, by lines.

export const lines = (text) => text.match(/[^\n]*\n|[^\n]+/g) ?? [];

// The changes that turn lines `a` into lines `b`: each puts `text` in place of a[from:to].
export function changes(a, b) {
  let start = 0, n = a.length, m = b.length;
  while (start < n && start < m && a[start] === b[start]) start++;
  while (n > start && m > start && a[n - 1] === b[m - 1]) n--, m--;
  [a, b, n, m] = [a.slice(start, n), b.slice(start, m), n - start, m - start];
  if (n * m > 4e6) return [{ from: start, to: start + n, text: b.join("") }];
  // common[i][j] is how many lines a[i:] and b[j:] can share.
  const common = Array.from({ length: n + 1 }, () => new Uint16Array(m + 1));
  for (let i = n; i--; )
    for (let j = m; j--; )
      common[i][j] =
        a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const found = [];
  for (let i = 0, j = 0, open; i < n || j < m; ) {
    if (a[i] === b[j]) {
      i++, j++, (open = null);
      continue;
    }
    if (!open) found.push((open = { from: start + i, to: start + i, text: "" }));
    if (i === n || (j < m && common[i][j + 1] >= common[i + 1][j])) open.text += b[j++];
    else open.to = start + ++i;
  }
  return found;
}

// Where both changed the same lines, `keep` decides, and `clashes` lists their side.
export function merge(base, mine, theirs, keep = "mine") {
  const old = lines(base), clashes = [], groups = [], parts = [];
  const all = [mine, theirs].flatMap((text, side) =>
    changes(old, lines(text)).map((change) => ({ ...change, side })));
  for (const change of all.sort((x, y) => x.from - y.from || x.to - y.to)) {
    const last = groups.at(-1);
    if (last && (change.from < last.to || change.to === last.from)) {
      last.to = Math.max(last.to, change.to);
      last.changes.push(change);
    } else groups.push({ from: change.from, to: change.to, changes: [change] });
  }
  let at = 0;
  for (const { from, to, changes } of groups) {
    const [ours, others] = [0, 1].map((side) => {
      const piece = old.slice(from, to);
      for (const c of changes.filter((c) => c.side === side).reverse())
        piece.splice(c.from - from, c.to - c.from, c.text);
      return piece.join("");
    });
    parts.push(old.slice(at, from).join(""));
    if (changes.length === 1 || ours === others) parts.push(changes[0].side ? others : ours);
    else {
      if (from < to) clashes.push(others);
      const choice = from < to ? keep : "both"; // Two additions at one place need no choice.
      parts.push(choice === "mine" ? "" : others, choice === "theirs" ? "" : ours);
    }
    at = to;
  }
  parts.push(old.slice(at).join(""));
  const ended = (text) => (!text || text.endsWith("\n") ? text : `${text}\n`);
  return { text: parts.filter(Boolean).reduce((text, part) => ended(text) + part, ""), clashes };
}

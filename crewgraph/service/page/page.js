// Text from runs reaches the page only as text nodes, or through the server's escaped templates.
const [main, actions, problem, login] = ["main", "#actions", "#problem", "#login"].map((it) => document.querySelector(it));
const UNFINISHED = ["queued", "running", "crashed"];
let visit = new AbortController();

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const pathOf = (id) => `runs/${encodeURIComponent(id)}`;
const link = (id) => make("a", { href: `#${pathOf(id)}` }, id);
const badge = (status) => make("span", { className: `badge ${status}` }, status);
const button = (label, act) => make("button", { type: "button", onclick: () => attempt(act) }, label);

async function request(path, body) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.key ?? ""}` };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal: visit.signal, ...sending });
  if (response.status === 401) login.hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
const json = async (path, body) => (await request(path, body)).json();

async function attempt(act) {
  try {
    await act();
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(problem, { textContent: error.message, hidden: false });
  }
}

/** Calls `draw` until the person goes elsewhere. It returns the milliseconds to wait, or nothing to stop. */
async function repeat(draw) {
  const { signal } = visit;
  for (let wait; !signal.aborted && (wait = await draw()); ) await new Promise((go) => setTimeout(go, wait));
}

function runs(offset) {
  let shown;
  return repeat(async () => {
    const page = await json(`runs?offset=${Number(offset) || 0}`);
    if (shown === (shown = JSON.stringify(page))) return 1500;
    const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
    const cost = (usage) => (!usage ? "" : usage.usd === null ? "unknown" : `$${(usage.usd ?? 0).toFixed(4)}`);
    const cells = (run) => [link(run.run_id), run.node, badge(run.status), new Date(run.created * 1000).toLocaleString(), cost(run.usage)];
    const table = make("table", {}, row("th", ["Run", "Node", "Status", "Started", "Cost"]), ...page.runs.map((run) => row("td", cells(run))));
    main.replaceChildren(page.runs.length ? table : "No runs here. Start one in the playground.", page.next ? make("a", { href: `#page/${page.next}` }, "Older") : "");
    return 1500;
  });
}

function card(id, pending) {
  const { kind, schema } = pending;
  const blank = (it) => it.default ?? it.enum?.[0] ?? { string: "", boolean: false, integer: 0, number: 0, array: [] }[it.type] ?? null;
  const fields = schema?.properties && Object.entries(schema.properties).map(([name, it]) => [name, blank(it)]);
  const start = kind === "approval" ? pending.arguments : fields && Object.fromEntries(fields);
  const reason = make("input", { placeholder: "A reason for denying, if any", ariaLabel: "Reason", size: 30 });
  const box = make("textarea", { ariaLabel: "Answer", value: start === undefined ? "" : JSON.stringify(start, null, 2) });
  const first = box.value;
  box.rows = Math.min(12, first.split("\n").length);
  const send = (label, value) => button(label, async () => {
    await json(`${pathOf(id)}/answers`, { answers: { [pending.id]: value() } });
    location.hash.startsWith("#inbox") ? whole.remove() : route();
  });
  const typed = () => (schema?.type === "string" ? box.value : JSON.parse(box.value));
  const choices = schema?.type === "boolean" ? [true, false] : schema?.enum;
  const controls = {
    approval: () => [box, send("Approve", () => box.value === first || typed()), send("Deny", () => !!reason.value && `no: ${reason.value}`), reason],
    unknown_outcome: () => [make("pre", {}, JSON.stringify(pending.arguments)), box, send("Run it again", () => true), send("Leave it unknown", () => false), send("Use this result", () => ({ result: box.value }))],
    budget: () => [box, send("Set this limit", typed)],
    question: () => choices?.map((it) => send(it === true ? "Yes" : it === false ? "No" : String(it), () => it)) ?? [box, send("Answer", typed)],
  }[kind]();
  const whole = make("div", { className: "card" }, link(id), " ", badge(kind), make("span", { className: "soft" }, ` ${pending.about ?? ""} ${pending.path}`), make("pre", { className: "paused" }, pending.question), ...controls);
  return whole;
}

/** Adds and removes cards, leaving alone any that a person may be typing in. */
function showCards(parent, waiting) {
  const keys = waiting.map(([id, pending]) => `${id} ${pending.id}`);
  for (const old of parent.querySelectorAll(".card")) if (!keys.includes(old.title)) old.remove();
  const have = [...parent.querySelectorAll(".card")].map((it) => it.title);
  waiting.forEach((pair, at) => have.includes(keys[at]) || parent.append(Object.assign(card(...pair), { title: keys[at] })));
}

function inbox() {
  const count = make("p", { className: "soft" });
  main.append(count);
  return repeat(async () => {
    const pages = await Promise.all(["paused", "running"].map((status) => json(`runs?status=${status}`)));
    const found = await Promise.all(pages.flatMap((page) => page.runs).map((run) => json(pathOf(run.run_id))));
    const waiting = found.flatMap((run) => run.pending.map((pending) => [run.run_id, { ...pending, about: `${run.node}, started ${new Date(run.created * 1000).toLocaleString()}` }]));
    count.textContent = waiting.length ? `${waiting.length}${pages[0].next ? " or more" : ""} waiting.` : "Nothing is waiting.";
    showCards(main, waiting.slice(0, 200));
    return 2000;
  });
}

async function streamText(id, into) {
  const reader = (await request(`${pathOf(id)}/events`)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const event of lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5))))
      if (event.data.text) into.textContent = (into.textContent + event.data.text).slice(-1500);
  }
  into.textContent = "";
}

function run(id) {
  const [buttons, live] = [make("div", {}), make("pre", { id: "live", className: "running" })];
  const act = (verb) => async () => (await json(`${pathOf(id)}/${verb}`, {}), route());
  actions.append(buttons, live);
  let status;
  return repeat(async () => {
    const began = performance.now();
    const state = await json(pathOf(id));
    const html = await (await request(`${pathOf(id)}/view`)).text();
    const going = UNFINISHED.includes(state.status);
    const open = new Map([...main.querySelectorAll("details")].map((it) => [it.id, it.open]));
    const scrolled = [...main.querySelectorAll(".scroll")].map((it) => [it.scrollLeft, it.scrollTop]);
    main.innerHTML = html;
    for (const part of main.querySelectorAll("details")) part.open = open.get(part.id) ?? part.open;
    main.querySelectorAll(".scroll").forEach((it, at) => it.scrollTo(...(scrolled[at] ?? [0, 0])));
    showCards(actions, state.pending.slice(0, 200).map((pending) => [id, pending]));
    if (going && !status) attempt(() => streamText(id, live));
    if (status !== (status = state.status))
      buttons.replaceChildren(going ? button("Cancel", act("cancel")) : ["failed", "cancelled"].includes(status) ? button("Resume", act("resume")) : "");
    return going && Math.max(500, 4 * (performance.now() - began));
  });
}

async function play() {
  const nodes = await json("nodes");
  const choice = make("select", { ariaLabel: "Node" }, ...nodes.map((node) => make("option", {}, node.name)));
  const fields = make("div", {});
  choice.onchange = () => {
    const node = nodes[choice.selectedIndex];
    const names = Object.keys(node.inputs);
    const boxes = (names.length ? names : [""]).map((name) => make("label", {}, name || "prompt", make("textarea", { name })));
    fields.replaceChildren(make("p", { className: "soft" }, node.description), ...boxes);
  };
  choice.onchange();
  const read = (text) => {
    try {
      return /^[[{]/.test(text) ? JSON.parse(text) : text;
    } catch {
      return text;
    }
  };
  main.append(choice, fields, button("Run", async () => {
    const given = [...fields.querySelectorAll("textarea")].filter((box) => box.value);
    const input = given[0]?.name === "" ? given[0].value : Object.fromEntries(given.map((box) => [box.name, read(box.value)]));
    location.hash = pathOf((await json("runs", { node: nodes[choice.selectedIndex].name, input })).run_id);
  }));
}

function route() {
  visit.abort();
  visit = new AbortController();
  problem.hidden = login.hidden = true;
  main.replaceChildren();
  actions.replaceChildren();
  const [page, part] = location.hash.slice(1).split("/");
  attempt(() => (page === "inbox" ? inbox() : page === "play" ? play() : page === "runs" && part ? run(decodeURIComponent(part)) : runs(part)));
}

login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.key = login.key.value;
  route();
};
addEventListener("hashchange", route);
route();

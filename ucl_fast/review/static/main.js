// The page: it shows one place at a time, and sends each step to the server, which holds the draft.

import { get, post } from "./api.js";
import { drawBeside, takenAt } from "./beside.js";
import { askParts, confirmApply, confirmRegroup, confirmUndo, pickTarget, showHistory, showKeys, whileWorking } from "./dialogs.js";
import { $, counted, isGroup, make, number, toast } from "./dom.js";
import { Grid, tilesOf } from "./grid.js";
import { NameField } from "./naming.js";
import { Selection } from "./selection.js";
import { drawSidebar } from "./sidebar.js";
import { holdKeysWhile, playHeldKeys } from "./typeahead.js";

const ABOUT = {
  proposal: "the most typical first",
  made: "a group that you made",
  known: "learned, the most typical first",
  seen: "taken for this class, the most novel first. They are not learned unless you move them to it",
  outliers: "novel but in no group, the most novel first",
  removed: "not to be learned",
  junk: "never to be proposed again",
};

let overview, places, place, listed;
let order = [];

const grid = new Grid($("#grid"), $("#size").valueAsNumber);
const selection = new Selection(grid, {
  change: drawSelection,
  open: openViewer,
  accepts: (key) => overview.isCurrent && key !== place.key && key !== "outliers",
  drop: (to) => run(() => step("move", { to })),
});

const nameField = new NameField({
  save: (key, name) => run(() => change("step", { action: "name", place: key, name })),
  leave: () => grid.element.focus(),
});

// Tasks run one after another, so that keys typed ahead act on what the step before has left.
let queue = Promise.resolve();
let waiting = 0;
holdKeysWhile(() => waiting > 0);

/** Returns a promise of whether the task went well. */
function run(task) {
  waiting++;
  document.body.setAttribute("aria-busy", true);
  const outcome = queue.then(task).then(() => true, (error) => report(error).then(() => false));
  queue = outcome.finally(() => {
    waiting--;
    queueMicrotask(() => {
      playHeldKeys();
      document.body.setAttribute("aria-busy", waiting > 0);
    });
  });
  return outcome;
}

/** A message may begin with a name or a path, so its letters stay as they are. */
async function report({ message, status }) {
  if (!overview) return $("#notices").replaceChildren(make("p", {}, `This review cannot be shown: ${message}`));
  if (status !== 409) return toast(`Not done: ${message}.`, true);
  await get("overview").then(take).catch(() => {});
  toast(`Not done: ${message}. The page now shows that change.`, true);
}

async function take(latest) {
  // After a regrouping, a proposal's key stands for other images.
  const isRegrouped = overview && latest.fineness !== overview.fineness;
  const position = isRegrouped ? 0 : Math.max(0, order.indexOf(place?.key));
  const wanted = isRegrouped ? null : place?.key ?? location.hash.slice(1);
  if (isRegrouped) nameField.forget();
  overview = latest;
  places = new Map(overview.places.map((each) => [each.key, each]));
  if (!places.has(wanted)) order = drawSidebar(places, wanted, visit);
  drawToolbar();
  await show(places.has(wanted) ? wanted : order[Math.min(position, order.length - 1)], isRegrouped);
}

async function show(key, anew = false) {
  const isSame = !anew && key === place?.key;
  listed = await get(`places/${key}`);
  place = places.get(key);
  history.replaceState(null, "", `#${key}`);
  order = drawSidebar(places, key, visit);
  $(".place[aria-current=true]").scrollIntoView({ block: "nearest" });
  drawHead();
  drawTiles(isSame);
  drawBeside(place, places, overview);
  if (!$("dialog[open]") && !document.activeElement.matches("#name, #fineness")) grid.element.focus();
}

function visit(key) {
  run(() => places.has(key) && show(key));
}

function drawTiles(keepScroll) {
  const cursor = keepScroll ? Math.min(selection.cursor, ...[...selection.indices].slice(0, 1)) : 0;
  selection.indices.clear();
  grid.show(tilesOf(listed, $("#stack").checked), keepScroll);
  selection.reset(cursor);
}

function drawToolbar() {
  const { title, batch, steps, redo, notices, isPending } = overview;
  document.title = `${title} · Review`;
  $("#title").textContent = title;
  $("#batch").textContent = `A batch of ${counted(batch)}`;
  $("#saved").textContent = steps.length ? `${counted(steps.length, "step")} saved, not applied` : isPending || !overview.isCurrent ? "" : "Applied";
  $("[data-do=undo]").title = steps.length ? `Undo: ${steps.at(-1)} (Ctrl+Z)` : "";
  $("[data-do=redo]").title = redo ? `Redo: ${redo} (Ctrl+Shift+Z)` : "";
  $("#notices").replaceChildren(...notices.map((text) => make("p", {}, text)));
  drawDial();
}

function drawDial() {
  const { fineness, canRegroup, isCurrent } = overview;
  Object.assign($("#fineness"), { value: fineness, disabled: !canRegroup });
  drawFineness(fineness);
  $("#grouping").title = canRegroup ? "Group the same batch anew (− and +)" : isCurrent ? "Some of it is learned. Undo that under History to group it anew." : "";
}

function drawFineness(value) {
  $("#fineness-value").value = value.toLocaleString("en", { signDisplay: "exceptZero" });
}

function drawHead() {
  const group = isGroup(place);
  Object.assign($("#heading"), { hidden: group, textContent: place.title });
  nameField.draw(place, group, overview.isCurrent);
  $("#verdicts").hidden = !group;
  $("[data-do=reject]").hidden = place.kind !== "proposal";
  for (const button of $("#verdicts").children) {
    button.setAttribute("aria-pressed", button.dataset.do.replace("Group", "") === place.verdict);
  }
  const tabs = ["known", "seen"].includes(place.kind) ? [["seen", "This batch"], ["known", "Learned"]] : [];
  $("#tabs").hidden = !tabs.length;
  $("#tabs").replaceChildren(...tabs.map(([kind, text]) => {
    const { key, count } = places.get(`${kind}-${place.label}`);
    const button = make("button", { onclick: () => visit(key) }, `${text} · ${number(count)}`);
    button.setAttribute("aria-pressed", key === place.key);
    return button;
  }));
  const usual = place.kind === "outliers" && !overview.isScored ? "in no group" : ABOUT[place.kind];
  const about = place.kind === "watch" ? `only watched. ${place.reason} Name it to learn it now` : usual;
  const confidence = place.confidence === null ? "" : ` Confidence ${place.confidence.toFixed(2)}, as proposed.`;
  $("#about").textContent = `${group && place.name ? `${place.title} · ` : ""}${counted(place.count)}, ${about}.${confidence}`;
  Object.assign($("#drift"), { hidden: !place.drift, textContent: `Possible drift. ${place.drift}` });
  grid.element.classList.toggle("faded", ["reject", "junk"].includes(place.verdict));
}

function drawSelection() {
  const count = selection.rows.length;
  $("#selected").textContent = count ? `${number(count)} selected` : "";
  $("[data-do=move] span").textContent = count || !isGroup(place) ? "Move to…" : "Merge into…";
  $("[data-do=split] span").textContent = count ? "Split off" : "Split…";
  for (const button of document.querySelectorAll("[data-do]")) button.disabled = !COMMANDS[button.dataset.do].can();
  drawDetails();
}

let detailsTimer;

function drawDetails() {
  const tile = grid.tiles[selection.cursor];
  const [row] = tile?.rows ?? [];
  clearTimeout(detailsTimer);
  if (!row) return $("#details").replaceChildren();
  if ($("#viewer").open) $("#viewer img").src = `images/${row}?large`;
  const draw = ({ caption, file, problem, isInBatch, pValue, movedFrom }) => {
    if (tile !== grid.tiles[selection.cursor]) return;
    const facts = [
      problem,
      pValue !== null && `p-value ${pValue.toPrecision(2)}`,
      !isInBatch && "from an earlier batch",
      tile.rows.length > 1 && `${tile.rows.length} near-copies`,
      movedFrom && `moved from ${movedFrom}`,
    ].filter(Boolean);
    Object.assign($("#details"), { textContent: [caption, ...facts].join(" · "), title: file ?? "" });
    $("#viewer p").textContent = [selection.indices.has(selection.cursor) && "✓ Selected", file ?? caption, ...facts].filter(Boolean).join(" · ");
  };
  detailsTimer = setTimeout(() => get(`rows/${row}`).then(draw, () => $("#details").replaceChildren()), 80);
}

function openViewer() {
  $("#viewer").showModal();
  drawDetails();
}

async function change(verb, body, { working, said = "Saved: " } = {}) {
  const call = post(verb, { revision: overview.revision, ...body });
  const answer = await (working ? whileWorking(working, call) : call);
  await take(answer.overview);
  toast(said + answer.what);
}

/** On the selection, or with none on the whole place. */
function step(action, body, options) {
  const rows = selection.indices.size ? selection.rows : null;
  return change("step", { action, place: place.key, rows, ...body }, options);
}

// A new name that was refused is offered again, to be mended.
let refusedName = "";

async function move(prefersNew) {
  const count = selection.rows.length;
  const isNear = ({ key }) => key === `known-${place.near}`;
  const all = [...places.values()].filter(({ key }) => key !== place.key);
  const targets = [...all.filter(isNear), ...all.filter(isGroup), ...all.filter((each) => each.kind === "known" && !isNear(each))];
  const title = prefersNew ? `Name ${counted(count)}` : count ? `Move ${counted(count)} to` : `Merge ${place.shown} into`;
  const answer = await pickTarget(title, targets, refusedName, prefersNew);
  refusedName = answer?.name ?? "";
  if (answer) await step(answer.to ? "move" : "group", answer);
  refusedName = "";
}

async function split() {
  if (selection.indices.size) return step("group");
  const parts = await askParts(place);
  if (parts) await step("split", { parts }, { working: "Splitting…" });
}

async function apply() {
  const knowsSome = overview.places.some(({ kind }) => kind === "known");
  const refused = nameField.refused.filter(([key]) => places.has(key));
  const problems = [...overview.problems, ...refused.map(([key, name]) => [key, `${places.get(key).title} could not be named ${name}. Mend the name, or press Escape in it`])];
  const answer = await confirmApply({ ...overview, problems }, places, knowsSome ? takenAt(overview.revision) : null);
  if (answer === true) await change("apply", {}, { working: "Learning…", said: "Applied: " });
  else if (answer) await show(answer);
}

async function regroup(fineness) {
  const discard = overview.hasWork || overview.spare !== null;
  try {
    if (fineness === overview.fineness || (discard && !(await confirmRegroup(overview)))) return;
    await change("regroup", { fineness, discard }, { working: "Grouping…", said: "Grouped anew: " });
  } finally {
    drawDial();
  }
}

/** To the dial's next notch in this direction, which is -1 or 1. */
function turn(way) {
  const [notch, end] = [$("#fineness").step, $("#fineness").max].map(Number);
  return {
    can: () => overview.canRegroup && way * overview.fineness < end,
    act: () => regroup(way * notch * (Math.floor((way * overview.fineness) / notch) + 1) + 0),
  };
}

async function openHistory() {
  const answer = await showHistory(overview);
  if (answer === "redo") await change("take_again", {}, { working: "Redoing…", said: "Redone: " });
  else if (answer && (await confirmUndo(overview))) await change("take_back", {}, { working: "Undoing…", said: "Undone: " });
}

const some = () => overview.isCurrent && selection.indices.size > 0;
const whole = () => overview.isCurrent && isGroup(place);
const always = () => true;
const verdict = (value, can = whole) => ({ can, act: () => place.verdict !== value && step("verdict", { verdict: value }) });
const neighbour = (offset) => ({ can: always, act: () => show(order.at((order.indexOf(place.key) + offset) % order.length)) });

const COMMANDS = {
  name: { can: () => some() || whole(), act: () => (some() ? move(true) : nameField.edit()) },
  move: { can: () => some() || whole(), act: () => move(false) },
  split: { can: () => some() || (overview.isCurrent && place.count > 1 && place.kind !== "known"), act: split },
  remove: { can: () => some() && (isGroup(place) || place.kind === "known"), act: () => step("move", { to: "removed" }) },
  junk: { can: () => some() && place.kind !== "junk", act: () => step("move", { to: "junk" }) },
  putBack: { can: () => some() && [...selection.indices].some((index) => grid.tiles[index].moved), act: () => step("put back") },
  learn: verdict("learn"),
  later: verdict("later"),
  reject: verdict("reject", () => whole() && place.kind === "proposal"),
  junkGroup: verdict("junk"),
  undo: { can: () => overview.steps.length > 0, act: () => change("undo", {}, { said: "Undone: " }) },
  redo: { can: () => overview.redo !== null, act: () => change("redo", {}, { said: "Redone: " }) },
  apply: { can: () => overview.canApply, act: apply },
  coarser: turn(-1),
  finer: turn(1),
  history: { can: always, act: openHistory },
  help: { can: always, act: showKeys },
  previous: neighbour(-1),
  next: neighbour(1),
};
const KEYS = {
  n: "name", m: "move", s: "split", r: "remove", delete: "remove", backspace: "remove", j: "junk", b: "putBack",
  l: "learn", w: "later", x: "reject", "[": "previous", "]": "next", "?": "help", "-": "coarser", "+": "finer", "=": "finer",
  "ctrl+z": "undo", "ctrl+shift+z": "redo", "ctrl+y": "redo", "ctrl+enter": "apply",
};

function command(name) {
  run(async () => {
    if (!place || !COMMANDS[name].can()) return;
    await COMMANDS[name].act();
    if (!nameField.isFocused) grid.element.focus();
  });
}

addEventListener("click", ({ target }) => {
  const name = target.closest("[data-do]")?.dataset.do;
  if (name) command(name);
});

addEventListener("keydown", (event) => {
  const { target, key, ctrlKey, metaKey, shiftKey, altKey } = event;
  if (!place || event.defaultPrevented || target.matches("select, input:not([type=range], [type=checkbox])")) return;
  if ($("#viewer").open) {
    if (key === "Enter") $("#viewer").close();
    if (key === "Enter" || (key !== "Escape" && selection.key(event))) event.preventDefault();
    return;
  }
  if ($("dialog[open]")) return;
  const isTyped = event.getModifierState("AltGraph") || "[]".includes(key); // on many keyboards these need Alt
  if (altKey && !isTyped) return;
  const held = (ctrlKey && !altKey) || metaKey ? `ctrl+${shiftKey ? "shift+" : ""}` : "";
  const name = KEYS[held + key.toLowerCase()];
  if (name) command(name);
  else if (target.matches("input") || (target.matches("button") && [" ", "Enter"].includes(key))) return;
  else if (!selection.key(event)) return;
  event.preventDefault();
});

$("#viewer").onclick = () => $("#viewer").close();
$("#fineness").oninput = ({ target }) => drawFineness(target.valueAsNumber);
$("#fineness").onchange = ({ target: { valueAsNumber } }) => run(() => regroup(valueAsNumber));
$("#stack").onchange = () => drawTiles(false);
$("#size").oninput = ({ target }) => grid.resize(target.valueAsNumber);

async function refresh() {
  const latest = await get("overview");
  if (latest.revision !== overview?.revision) await take(latest);
}

addEventListener("focus", () => waiting || run(refresh));
run(refresh);

// Holds the page's state, and wires keys and buttons to commands.
//
// A bucket is one list of images: a group, a known class or a bin. The page shows one bucket at a time.
// The server holds the draft, so each step is sent there, and the page is redrawn from the reply.

import { get, post } from "./api.js";
import { drawComparison, getOverlaps } from "./comparison.js";
import { drawDetails } from "./details.js";
import { askParts, confirmApply, confirmRegroup, confirmUndo, pickTarget, showHistory, showKeys, whileWorking } from "./dialogs.js";
import { $, formatCount, formatNumber, isGroup, make, toast } from "./dom.js";
import { Grid, makeTiles } from "./grid.js";
import { drawFinenessSlider, drawFinenessValue, drawHeading, drawToolbar } from "./header.js";
import { NameField } from "./name_field.js";
import { Selection } from "./selection.js";
import { drawSidebar } from "./sidebar.js";
import { TaskQueue } from "./tasks.js";

let overview; // This is the server's last description of the review.
let buckets; // This maps the key of each bucket in the overview to the bucket.
let bucket; // This bucket is open.
let listing; // These are the open bucket's rows, with the revision that they are of.
let sidebarOrder = [];

const tasks = new TaskQueue(reportError);
const run = (task) => tasks.run(task);

const grid = new Grid($("#grid"), $("#size").valueAsNumber);
const selection = new Selection(grid, {
  change: drawSelection,
  open: openViewer,
  accepts: (key) => overview.isCurrent && key !== bucket.key && key !== "outliers",
  drop: (to) => run(() => sendStep("move", { to })),
});

const nameField = new NameField({
  save: (key, name) => run(() => sendChange("step", { action: "name", bucket: key, name })),
  leave: () => grid.element.focus(),
});

/** Shows why a task failed. The message is not capitalised, since it may begin with a name or a path. */
async function reportError({ message, status }) {
  if (!overview) return $("#notices").replaceChildren(make("p", {}, `This review cannot be shown: ${message}`));
  if (status !== 409) return toast(`Not done: ${message}.`, true);
  await get("overview").then(drawOverview).catch(() => {});
  toast(`Not done: ${message}. The page now shows that change.`, true);
}

/**
 * Redraws the page. The open bucket stays open; if it is gone, the one that took its position opens.
 * `updated` is the open bucket's new listing, if the caller has it.
 */
async function drawOverview(latest, updated) {
  // After a regrouping, a proposal's key stands for other images.
  const isRegrouped = overview && latest.fineness !== overview.fineness;
  const position = isRegrouped ? 0 : Math.max(0, sidebarOrder.indexOf(bucket?.key));
  const wanted = isRegrouped ? null : bucket?.key ?? location.hash.slice(1);
  if (isRegrouped) nameField.forget();
  overview = latest;
  buckets = new Map(overview.buckets.map((each) => [each.key, each]));
  if (!buckets.has(wanted)) sidebarOrder = drawSidebar(buckets, wanted, visit);
  drawToolbar(overview);
  if (buckets.has(wanted)) await openBucket(wanted, { updated });
  else await openBucket(sidebarOrder[Math.min(position, sidebarOrder.length - 1)], { scrollToTop: isRegrouped });
}

async function openBucket(key, { scrollToTop = false, updated } = {}) {
  const keepScroll = !scrollToTop && key === bucket?.key;
  listing = { ...(updated ?? (await get(`buckets/${key}`))), revision: overview.revision };
  bucket = buckets.get(key);
  history.replaceState(null, "", `#${key}`);
  sidebarOrder = drawSidebar(buckets, key, visit);
  $(".bucket[aria-current=true]").scrollIntoView({ block: "nearest" });
  drawHeading(bucket, buckets, overview, visit);
  nameField.draw(bucket, isGroup(bucket), overview.isCurrent);
  grid.element.classList.toggle("faded", ["reject", "junk"].includes(bucket.verdict));
  drawTiles(keepScroll);
  drawComparison(bucket, buckets, overview);
  if (!$("dialog[open]") && !document.activeElement.matches("#name, #fineness")) grid.element.focus();
}

function visit(key) {
  run(() => buckets.has(key) && openBucket(key));
}

/** Fills the grid and clears the selection. With `keepScroll`, the cursor stays where the selection began. */
function drawTiles(keepScroll) {
  const [firstSelected = Infinity] = selection.indices;
  const cursor = keepScroll ? Math.min(selection.cursor, firstSelected) : 0;
  selection.indices.clear();
  grid.show(makeTiles(listing, $("#stack").checked), keepScroll);
  selection.reset(cursor);
}

/** Shows the selection's size, and enables the buttons that apply to it. */
function drawSelection() {
  const count = selection.rowCount;
  $("#selected").textContent = count ? `${formatNumber(count)} selected` : "";
  $("[data-do=move] span").textContent = count || !isGroup(bucket) ? "Move to…" : "Merge into…";
  $("[data-do=split] span").textContent = count ? "Split off" : "Split…";
  for (const button of document.querySelectorAll("[data-do]")) button.disabled = !COMMANDS[button.dataset.do].can();
  drawDetails(grid, selection);
}

function openViewer() {
  $("#viewer").showModal();
  drawDetails(grid, selection);
}

/** Returns the listing with its rows from `start` to `end` replaced. */
function patchListing({ start, end, rows, copies, moved }) {
  return { rows: listing.rows.slice(0, start).concat(rows, listing.rows.slice(end)), copies, moved };
}

/** Posts a change and redraws the page. `working` is shown in a dialog meanwhile, and `prefix` starts the toast. */
async function sendChange(verb, body, { working, prefix = "Saved: " } = {}) {
  const listed = listing.revision === overview.revision ? bucket.key : null;
  const call = post(verb, { revision: overview.revision, listed, ...body });
  const reply = await (working ? whileWorking(working, call) : call);
  await drawOverview(reply.overview, reply.rowChanges && patchListing(reply.rowChanges));
  toast(prefix + reply.what);
}

/** Posts a step on the selection, or with none on the whole bucket. */
function sendStep(action, body, options) {
  // The server knows the bucket's rows at this revision, so a selection of all of them is not listed.
  const isAll = selection.indices.size === grid.tiles.length && listing.revision === overview.revision;
  const rows = selection.indices.size && !isAll ? selection.rows : null;
  return sendChange("step", { action, bucket: bucket.key, rows, ...body }, options);
}

// A new name that was refused is offered again, to be mended.
let refusedName = "";

/** Asks for a target, and moves the selection there, or with none the whole group. */
async function moveOrMerge(prefersNew) {
  const count = selection.rowCount;
  const isNear = ({ key }) => key === `known-${bucket.near}`;
  const all = [...buckets.values()].filter(({ key }) => key !== bucket.key);
  const targets = [...all.filter(isNear), ...all.filter(isGroup), ...all.filter((each) => each.kind === "known" && !isNear(each))];
  const title = prefersNew ? `Name ${formatCount(count)}` : count ? `Move ${formatCount(count)} to` : `Merge ${bucket.displayName} into`;
  const answer = await pickTarget(title, targets, refusedName, prefersNew);
  refusedName = answer?.name ?? "";
  if (answer) await sendStep(answer.to ? "move" : "group", answer);
  refusedName = "";
}

/** Makes the selection a new group, or with none asks into how many clusters to split the bucket. */
async function split() {
  if (selection.indices.size) return sendStep("group");
  const parts = await askParts(bucket);
  if (parts) await sendStep("split", { parts }, { working: "Splitting…" });
}

async function applyDraft() {
  const knowsSome = overview.buckets.some(({ kind }) => kind === "known");
  const refused = nameField.refused.filter(([key]) => buckets.has(key));
  const explain = ([key, name]) => [key, `${buckets.get(key).title} could not be named ${name}. Mend the name, or press Escape in it`];
  const problems = [...overview.problems, ...refused.map(explain)];
  const answer = await confirmApply({ ...overview, problems }, buckets, knowsSome ? getOverlaps(overview.revision) : null);
  if (answer === true) await sendChange("apply", {}, { working: "Learning…", prefix: "Applied: " });
  else if (answer) await openBucket(answer);
}

async function regroup(fineness) {
  const discard = overview.hasWork || overview.tableBackup !== null;
  try {
    if (fineness === overview.fineness || (discard && !(await confirmRegroup(overview)))) return;
    await sendChange("regroup", { fineness, discard }, { working: "Grouping…", prefix: "Grouped anew: " });
  } finally {
    drawFinenessSlider(overview);
  }
}

/** Returns the command that regroups at the slider's next notch in this direction, which is -1 or 1. */
function finenessCommand(direction) {
  const [notch, end] = [$("#fineness").step, $("#fineness").max].map(Number);
  const nextNotch = () => direction * notch * (Math.floor((direction * overview.fineness) / notch) + 1);
  return {
    can: () => overview.canRegroup && direction * overview.fineness < end,
    act: () => regroup(nextNotch() + 0), // Adding 0 turns -0 into 0.
  };
}

async function openHistory() {
  const answer = await showHistory(overview);
  if (answer === "redo") await sendChange("redo_change", {}, { working: "Redoing…", prefix: "Redone: " });
  else if (answer && (await confirmUndo(overview))) await sendChange("undo_change", {}, { working: "Undoing…", prefix: "Undone: " });
}

const hasSelection = () => overview.isCurrent && selection.indices.size > 0;
const isEditableGroup = () => overview.isCurrent && isGroup(bucket);
const always = () => true;
const verdictCommand = (value, can = isEditableGroup) => ({ can, act: () => bucket.verdict !== value && sendStep("verdict", { verdict: value }) });
const neighbourKey = (offset) => sidebarOrder.at((sidebarOrder.indexOf(bucket.key) + offset) % sidebarOrder.length);
const neighbourCommand = (offset) => ({ can: always, act: () => openBucket(neighbourKey(offset)) });

// Each command has can(), which also enables its button, and act(). A button names its command in data-do.
const COMMANDS = {
  name: { can: () => hasSelection() || isEditableGroup(), act: () => (hasSelection() ? moveOrMerge(true) : nameField.edit()) },
  move: { can: () => hasSelection() || isEditableGroup(), act: () => moveOrMerge(false) },
  split: { can: () => hasSelection() || (overview.isCurrent && bucket.count > 1 && bucket.kind !== "known"), act: split },
  remove: { can: () => hasSelection() && (isGroup(bucket) || bucket.kind === "known"), act: () => sendStep("move", { to: "removed" }) },
  junk: { can: () => hasSelection() && bucket.kind !== "junk", act: () => sendStep("move", { to: "junk" }) },
  putBack: { can: () => hasSelection() && [...selection.indices].some((index) => grid.tiles[index].moved), act: () => sendStep("put back") },
  learn: verdictCommand("learn"),
  later: verdictCommand("later"),
  reject: verdictCommand("reject", () => isEditableGroup() && bucket.kind === "proposal"),
  junkGroup: verdictCommand("junk"),
  undo: { can: () => overview.steps.length > 0, act: () => sendChange("undo", {}, { prefix: "Undone: " }) },
  redo: { can: () => overview.redo !== null, act: () => sendChange("redo", {}, { prefix: "Redone: " }) },
  apply: { can: () => overview.canApply, act: applyDraft },
  coarser: finenessCommand(-1),
  finer: finenessCommand(1),
  history: { can: always, act: openHistory },
  help: { can: always, act: showKeys },
  previous: neighbourCommand(-1),
  next: neighbourCommand(1),
};
const KEYS = {
  n: "name", m: "move", s: "split", r: "remove", delete: "remove", backspace: "remove", j: "junk", b: "putBack",
  l: "learn", w: "later", x: "reject", "[": "previous", "]": "next", "?": "help", "-": "coarser", "+": "finer", "=": "finer",
  "ctrl+z": "undo", "ctrl+shift+z": "redo", "ctrl+y": "redo", "ctrl+enter": "apply",
};

function runCommand(name) {
  run(async () => {
    if (!bucket || !COMMANDS[name].can()) return;
    await COMMANDS[name].act();
    if (!nameField.isFocused) grid.element.focus();
  });
}

addEventListener("click", ({ target }) => {
  const name = target.closest("[data-do]")?.dataset.do;
  if (name) runCommand(name);
});

addEventListener("keydown", (event) => {
  const { target, key, ctrlKey, metaKey, shiftKey, altKey } = event;
  if (!bucket || event.defaultPrevented || target.matches("select, input:not([type=range], [type=checkbox])")) return;
  if ($("#viewer").open) {
    if (key === "Enter") $("#viewer").close();
    if (key === "Enter" || (key !== "Escape" && selection.handleKey(event))) event.preventDefault();
    return;
  }
  if ($("dialog[open]")) return;
  const isTyped = event.getModifierState("AltGraph") || "[]".includes(key); // On many keyboards, these need Alt.
  if (altKey && !isTyped) return;
  const modifiers = (ctrlKey && !altKey) || metaKey ? `ctrl+${shiftKey ? "shift+" : ""}` : "";
  const name = KEYS[modifiers + key.toLowerCase()];
  if (name) runCommand(name);
  else if (target.matches("input") || (target.matches("button") && [" ", "Enter"].includes(key))) return;
  else if (!selection.handleKey(event)) return;
  event.preventDefault();
});

$("#viewer").onclick = () => $("#viewer").close();
$("#fineness").oninput = ({ target }) => drawFinenessValue(target.valueAsNumber);
$("#fineness").onchange = ({ target: { valueAsNumber } }) => run(() => regroup(valueAsNumber));
$("#stack").onchange = () => drawTiles(false);
$("#size").oninput = ({ target }) => grid.resize(target.valueAsNumber);

/** Catches up with what another tab or program has changed. */
async function refresh() {
  const latest = await get("overview");
  if (latest.revision !== overview?.revision) await drawOverview(latest);
}

addEventListener("focus", () => tasks.isBusy || run(refresh));
run(refresh);

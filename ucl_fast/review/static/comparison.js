// Draws the panel beside the grid: a known class's images, and the share of each known class that the group would take.

import { get } from "./api.js";
import { $, formatPercent, make, toast } from "./dom.js";
import { Grid, makeTiles } from "./grid.js";

const PAUSE_MS = 300; // Quick steps do not each start an estimate.
const grid = new Grid($("#exemplars"), 72);
const select = $("#compare");
let drawn = {};
let estimate = {};
let timer;

/** Returns a promise of each group's overlap with the known classes. It is fetched once for each revision. */
export function getOverlaps(revision) {
  if (estimate.revision !== revision) estimate = { revision, overlaps: get("overlaps") };
  return estimate.overlaps;
}

async function drawClass(keepScroll) {
  const key = select.value;
  $("#compare-label").textContent = key === `known-${drawn.near}` ? "Nearest known class" : "A known class";
  try {
    const listing = await get(`buckets/${key}`);
    if (key === select.value) grid.show(makeTiles(listing, true), keepScroll);
  } catch (error) {
    toast(error.message, true);
  }
}

async function drawOverlap(bucket, revision) {
  const note = (text) => [make("p", { className: "soft" }, text)];
  const bar = ({ title, share }) => {
    const fill = make("i");
    fill.style.width = `${100 * share}%`;
    const parts = [make("span", { title }, title), make("span", { className: "bar" }, fill), make("span", {}, formatPercent(share))];
    return make("div", { className: "share" }, ...parts);
  };
  const content = await getOverlaps(revision).then(
    ({ [bucket.key]: shares = [] }) => (shares.length ? shares.map(bar) : note("Nothing from the known classes.")),
    (error) => note(`No preview: ${error.message}`),
  );
  if (drawn.key === bucket.key && drawn.revision === revision) $("#overlap").replaceChildren(...content);
}

/** Shows the bucket's nearest known class, or the one that the reviewer chose for this bucket. */
export function drawComparison(bucket, buckets, { revision, isCurrent }) {
  const classes = [...buckets.values()].filter(({ kind }) => kind === "known");
  const before = select.value;
  const wanted = drawn.key === bucket.key ? before : `known-${bucket.near}`;
  drawn = { key: bucket.key, near: bucket.near, revision };
  clearTimeout(timer);
  $("#comparison").hidden = !classes.length;
  if (!classes.length) return;
  select.replaceChildren(...classes.map(({ key, title }) => new Option(title, key)));
  select.value = [wanted, before, classes[0].key].find((key) => buckets.has(key));
  drawClass(select.value === before);
  $("#overlap-section").hidden = bucket.verdict !== "learn" || !isCurrent;
  if ($("#overlap-section").hidden) return;
  $("#overlap").replaceChildren(make("p", { className: "soft" }, "Working it out…"));
  timer = setTimeout(() => drawOverlap(bucket, revision), estimate.revision === revision ? 0 : PAUSE_MS);
}

select.onchange = () => drawClass(false);

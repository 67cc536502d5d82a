// Draws the sidebar, which lists the groups, the bins and the known classes.

import { $, formatCount, isGroup, make, formatNumber } from "./dom.js";

const VERDICTS = { learn: "learn", later: "later", reject: "rejected", junk: "junk" };
const chip = (kind, text) => make("span", { className: `chip ${kind}` }, text);

/** Returns the contents for a group: its first image, name, size, verdict and confidence. */
function makeGroupEntry(bucket, buckets) {
  const near = buckets.get(`known-${bucket.near}`);
  const needsName = bucket.verdict === "learn" && bucket.kind !== "proposal" && !bucket.name;
  const isOnlyWatched = bucket.kind === "watch" && bucket.verdict === "later";
  return [
    make("img", { src: `images/${bucket.cover}`, alt: "", loading: "lazy" }),
    make("span", { className: "label" }, make("b", {}, bucket.displayName),
      make("small", { title: formatCount(bucket.count) }, formatNumber(bucket.count) + (near ? ` · near ${near.title}` : ""))),
    make("span", { className: "chips" },
      needsName ? chip("unnamed", "name it") : !isOnlyWatched && chip(bucket.verdict, VERDICTS[bucket.verdict]),
      bucket.drift && chip("drift", "drift?"),
      bucket.confidence !== null && make("span", { className: "confidence", title: "Confidence" }, bucket.confidence.toFixed(2))),
  ];
}

/** Returns the contents for a bin or a known class. A class also gives how many of the batch were `seen` as it. */
function makePlainEntry(bucket, seen) {
  return [
    make("span", { className: "label" }, make("span", {}, bucket.displayName), seen?.count > 0 && make("small", {}, `${formatNumber(seen.count)} in this batch`)),
    bucket.kind === "known" && bucket.added > 0 && chip("added", `+${formatNumber(bucket.added)}`),
    make("span", { className: "count" }, formatNumber(bucket.count)),
  ];
}

/** Draws the list, and returns its keys from top to bottom. */
export function drawSidebar(buckets, current, visit) {
  const keys = [];
  const entry = (bucket) => {
    const seen = bucket.kind === "known" && buckets.get(`seen-${bucket.label}`);
    const isCurrent = [bucket.key, seen?.key].includes(current);
    const key = seen?.count && !bucket.added ? seen.key : bucket.key;
    keys.push(isCurrent ? current : key);
    const parts = isGroup(bucket) ? makeGroupEntry(bucket, buckets) : makePlainEntry(bucket, seen);
    const button = make("button", { className: "bucket", onclick: () => visit(key) }, ...parts);
    button.dataset.drop = bucket.key;
    button.setAttribute("aria-current", isCurrent);
    return button;
  };
  const section = (title, kinds, whenEmpty) => {
    const entries = kinds.flatMap((kind) => [...buckets.values()].filter((bucket) => bucket.kind === kind)).map(entry);
    return [make("h3", {}, title), ...(entries.length ? entries : [make("p", { className: "soft" }, whenEmpty)])];
  };
  $("#buckets").replaceChildren(
    ...section("Proposals, by confidence", ["proposal", "made"], "None to review."),
    ...section("Watch list", ["watch"], "Empty."),
    ...section("In no group", ["outliers", "removed", "junk"]),
    ...section("Known classes", ["known"], "No class is known yet."),
  );
  return keys;
}

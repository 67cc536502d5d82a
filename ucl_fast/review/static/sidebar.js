// The list of groups, bins and known classes.

import { $, counted, isGroup, make, number } from "./dom.js";

const VERDICTS = { learn: "learn", later: "later", reject: "rejected", junk: "junk" };
const chip = (kind, text) => make("span", { className: `chip ${kind}` }, text);

function groupParts(place, places) {
  const near = places.get(`known-${place.near}`);
  const needsName = place.verdict === "learn" && place.kind !== "proposal" && !place.name;
  const isOnlyWatched = place.kind === "watch" && place.verdict === "later";
  return [
    make("img", { src: `images/${place.cover}`, alt: "", loading: "lazy" }),
    make("span", { className: "label" }, make("b", {}, place.shown),
      make("small", { title: counted(place.count) }, number(place.count) + (near ? ` · near ${near.title}` : ""))),
    make("span", { className: "chips" },
      needsName ? chip("unnamed", "name it") : !isOnlyWatched && chip(place.verdict, VERDICTS[place.verdict]),
      place.drift && chip("drift", "drift?"),
      place.confidence !== null && make("span", { className: "confidence", title: "Confidence" }, place.confidence.toFixed(2))),
  ];
}

/** A known class has the number of its learned images, and under its name that of the batch's. */
function plainParts(place, seen) {
  return [
    make("span", { className: "label" }, make("span", {}, place.shown), seen?.count > 0 && make("small", {}, `${number(seen.count)} in this batch`)),
    place.kind === "known" && place.added > 0 && chip("added", `+${number(place.added)}`),
    make("span", { className: "count" }, number(place.count)),
  ];
}

/** Draws the list, and returns its keys from top to bottom. */
export function drawSidebar(places, current, go) {
  const keys = [];
  const entry = (place) => {
    const seen = place.kind === "known" && places.get(`seen-${place.label}`);
    const isCurrent = [place.key, seen?.key].includes(current);
    const key = seen?.count && !place.added ? seen.key : place.key;
    keys.push(isCurrent ? current : key);
    const parts = isGroup(place) ? groupParts(place, places) : plainParts(place, seen);
    const button = make("button", { className: "place", onclick: () => go(key) }, ...parts);
    button.dataset.drop = place.key;
    button.setAttribute("aria-current", isCurrent);
    return button;
  };
  const section = (title, kinds, whenEmpty) => {
    const entries = kinds.flatMap((kind) => [...places.values()].filter((place) => place.kind === kind)).map(entry);
    return [make("h3", {}, title), ...(entries.length ? entries : [make("p", { className: "soft" }, whenEmpty)])];
  };
  $("#places").replaceChildren(
    ...section("Proposals, by confidence", ["proposal", "made"], "None to review."),
    ...section("Watch list", ["watch"], "Empty."),
    ...section("In no group", ["outliers", "removed", "junk"]),
    ...section("Known classes", ["known"], "No class is known yet."),
  );
  return keys;
}

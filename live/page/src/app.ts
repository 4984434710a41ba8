// Puts the page together, and shows the view that the address names.

import { chart } from "./chart.ts";
import { diagnose } from "./diagnosis.ts";
import { badge, find, h, show, update } from "./dom.ts";
import { Zone } from "./format.ts";
import { pipeline } from "./pipeline.ts";
import { current, link } from "./route.ts";
import { searchBox } from "./search.ts";
import { onStatus, start } from "./status.ts";
import { toggle } from "./theme.ts";
import { watchlist } from "./watchlist.ts";
import { welcome } from "./welcome.ts";

const [main, stage, side] = [find("main"), h("section", { class: "chart" }), h("aside")];
let view = new AbortController();
// The watchlist stays as the chart beside it changes.
let market: AbortController | undefined;

function render() {
  const { series, ...route } = current();
  const [isPipeline, focused] = [route.view === "pipeline", document.activeElement?.id];
  view.abort();
  view = new AbortController();
  if (isPipeline || !series) {
    market?.abort();
    market = undefined;
    if (isPipeline) pipeline(main, new Zone(route.tz), view.signal);
    else welcome(main, view.signal);
  } else {
    if (!market) {
      market = new AbortController();
      show(main, h("div", { class: "market" }, stage, side));
      watchlist(side, market.signal);
    }
    chart(stage, { ...route, series }, view.signal);
  }
  const tab = (title: string, name?: string) =>
    h("a", { id: `tab-${title}`, href: link({ view: name }), "aria-current": isPipeline === !!name && "page" }, title);
  show(find("header nav"), tab("Chart"), tab("Pipeline", "pipeline"));
  find("#health").setAttribute("href", link({ view: "pipeline" }));
  document.title = `${isPipeline ? "Pipeline" : (series ?? "Welcome")} · ticklane`;
  if (focused) document.getElementById(focused)?.focus();
}

onStatus(new AbortController().signal, (status) => {
  const [worst] = diagnose(status);
  update(find("#health"), badge(worst?.tone ?? "good", worst?.what ?? "All is well"));
  if (status) find("#synthetic").hidden = status.name !== "demo";
});
find("#theme").onclick = toggle;
searchBox(find("#search"));
addEventListener("hashchange", render);
start();
render();

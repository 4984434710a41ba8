// Puts the page together, and shows the view that the address names.

import { token } from "./api.ts";
import { chart } from "./chart.ts";
import { diagnose } from "./diagnosis.ts";
import { badge, find, h, show, update } from "./dom.ts";
import { fleet } from "./fleet.ts";
import { Zone } from "./format.ts";
import { pipeline } from "./pipeline.ts";
import { current, link } from "./route.ts";
import { searchBox } from "./search.ts";
import { signIn, useToken } from "./signin.ts";
import { disconnect } from "./socket.ts";
import { isAway, onStatus, party, start } from "./status.ts";
import { toggle } from "./theme.ts";
import { watchlist } from "./watchlist.ts";
import { welcome } from "./welcome.ts";

const [main, stage, side] = [find("main"), h("section", { class: "chart" }), h("aside")];
let view = new AbortController();
// The watchlist stays as the chart beside it changes.
let market: AbortController | undefined;

function render() {
  const { series, ...route } = current();
  const [own, focused] = [
    party ? undefined : ["pipeline", "fleet"].find((name) => name === route.view),
    document.activeElement?.id,
  ];
  view.abort();
  view = new AbortController();
  if (own || !series) {
    market?.abort();
    market = undefined;
    if (own === "fleet") fleet(main, view.signal);
    else if (own) pipeline(main, new Zone(route.tz), view.signal);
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
    h("a", { id: `tab-${title}`, href: link({ view: name }), "aria-current": own === name && "page" }, title);
  show(find("header nav"), tab("Chart"), !party && tab("Pipeline", "pipeline"), !party && tab("Fleet", "fleet"));
  if (!party) find("#health").setAttribute("href", link({ view: "pipeline" }));
  document.title = `${own ? (own === "fleet" ? "Fleet" : "Pipeline") : (series ?? "Welcome")} · ticklane`;
  if (focused) document.getElementById(focused)?.focus();
}

onStatus(new AbortController().signal, (status) => {
  const [worst] = party && !isAway ? [] : diagnose(status);
  update(find("#health"), badge(worst?.tone ?? "good", worst?.what ?? party ?? "All is well"));
  if (status) find("#synthetic").hidden = status.name !== "demo";
});
find("#theme").onclick = toggle;
searchBox(find("#search"));
find("#leave").onclick = () => useToken();
find("#leave").hidden = !token;
start((isAdmitted) => {
  find("#search").hidden = find("#health").hidden = !isAdmitted;
  if (isAdmitted) {
    addEventListener("hashchange", render);
    return render();
  }
  removeEventListener("hashchange", render);
  view.abort();
  market?.abort();
  disconnect();
  show(find("header nav"));
  signIn(main);
});

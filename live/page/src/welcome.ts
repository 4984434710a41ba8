// What shows while no series is chosen: the first one there is, or else how to send one.

import { ask, every, type Listed } from "./api.ts";
import { h, show, update } from "./dom.ts";
import { chartOf, link } from "./route.ts";
import { party } from "./status.ts";

const WAYS = [
  [
    "Send one tick from Python",
    `python -c 'import ticklane; ticklane.Publisher("nyse").send("BRK.B", price=470.25, size=100)'`,
  ],
  ["Or from anything that speaks NATS", `nats pub ticks.nyse '{"symbol": "BRK.B", "price": 470.25, "size": 100}'`],
  ["Take an exchange's feed", "ticklane feed coinbase BTC-USD ETH-USD"],
  ["Load history from files", "ticklane load trades.csv --source nyse"],
];

export function welcome(place: HTMLElement, signal: AbortSignal) {
  const section = h("section", { class: "welcome" });
  show(place, section);
  const look = async () => {
    const [first] = (await ask<{ series: Listed[] }>("series", { limit: 1 }, signal)).series;
    if (first) return location.replace(link(chartOf(first.series)));
    if (party)
      return update(section, h("h1", {}, "No data yet"), h("p", {}, `No series is routed to ${party} so far.`));
    const ways = WAYS.flatMap(([title, command]) => [h("h2", {}, title), h("pre", {}, command)]);
    update(
      section,
      h("h1", {}, "No data yet"),
      h("p", {}, "The daemon is waiting for ticks. The first one opens its chart here."),
      ...ways,
    );
  };
  void every(1_000, signal, look, (error) => update(section, h("h1", {}, "No answer"), h("p", {}, error.message)));
}

// The last ten minutes of the pipeline, as three small charts.

import { AreaSeries, createChart, type UTCTimestamp } from "lightweight-charts";
import { ask, every, ms, type Status, type Trend } from "./api.ts";
import { h, update } from "./dom.ts";
import * as format from "./format.ts";
import { TREND_SECONDS } from "./status.ts";
import { colour, dress } from "./theme.ts";

const SHOWN = [
  ["received", "Ticks per second", format.count, format.compact],
  ["live_age_ms", "Live age", format.duration, format.duration],
  ["store_lag_ms", "Store lag", format.duration, format.duration],
] as const;

function trend([column, title, spell, spellAxis]: (typeof SHOWN)[number], zone: format.Zone, signal: AbortSignal) {
  const [latest, place] = [h("b"), h("div", { class: "trend", role: "img", "aria-label": `${title}, over time` })];
  const clock = (time: number) => zone.text(time * 1_000).slice(11);
  const chart = createChart(place, {
    autoSize: true,
    layout: { attributionLogo: false, fontSize: 11 },
    handleScroll: false,
    handleScale: false,
    localization: { locale: "en", priceFormatter: (value: number) => spellAxis(value), timeFormatter: clock },
    rightPriceScale: { scaleMargins: { top: 0.12, bottom: 0.06 }, minimumWidth: 56 },
    timeScale: {
      timeVisible: true,
      fixLeftEdge: true,
      fixRightEdge: true,
      minBarSpacing: 0.1,
      tickMarkFormatter: clock,
    },
  });
  const series = chart.addSeries(AreaSeries, {
    lineWidth: 2,
    lastValueVisible: false,
    priceLineVisible: false,
    autoscaleInfoProvider: (own: () => { priceRange: { maxValue: number } | null } | null) => ({
      priceRange: { minValue: 0, maxValue: Math.max(own()?.priceRange?.maxValue ?? 0, 10) },
    }),
  });
  dress(chart, signal, () =>
    series.applyOptions({
      lineColor: colour("accent"),
      topColor: colour("accent-faint"),
      bottomColor: colour("accent-clear"),
    }),
  );
  const draw = (found: Trend) => {
    const points = new Map(
      found.time.map((time, at) => [Math.floor(ms(time) / 1_000) as UTCTimestamp, found[column][at] ?? 0]),
    );
    series.setData([...points].sort(([a], [b]) => a - b).map(([time, value]) => ({ time, value })));
    chart.timeScale().fitContent();
    update(latest, spell(found[column].at(-1) ?? 0));
  };
  return { draw, element: h("section", { class: "card third" }, h("h2", {}, title, latest), place) };
}

export function trends(zone: format.Zone, signal: AbortSignal): HTMLElement[] {
  const charts = SHOWN.map((one) => trend(one, zone, signal));
  void every(1_000, signal, async () => {
    const { trend } = await ask<Status>("status", { trend: TREND_SECONDS }, signal);
    for (const chart of signal.aborted ? [] : charts) chart.draw(trend);
  });
  return charts.map((chart) => chart.element);
}

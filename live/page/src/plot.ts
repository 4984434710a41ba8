// Draws bars as candles or a line, with their volume and gaps, and asks for older ones on scrolling back.

import {
  CandlestickSeries,
  CrosshairMode,
  createChart,
  HistogramSeries,
  type IChartApi,
  type ISeriesApi,
  LineSeries,
  LineType,
  type Logical,
  TickMarkType,
  type UTCTimestamp,
} from "lightweight-charts";
import type { Gap } from "./api.ts";
import type { Bar } from "./bars.ts";
import { h, show } from "./dom.ts";
import * as format from "./format.ts";
import { emptyTimes, shading } from "./shading.ts";
import { colour, dress } from "./theme.ts";

// While the newest bar is in view, old ones are let go past the first count. The second bounds scrolling back.
const LIVE_BARS_MAX = 4_000;
const BARS_MAX = 100_000;
const NEAR_START = 30;

export interface Look {
  /** The length of a bar, or 0 for ticks. */
  step: number;
  zone: format.Zone;
  /** Names a bar of a day or longer, in place of its start. */
  label?: (time: number) => string;
  older: (before: number) => Promise<Bar[]>;
  onError: (error: Error) => void;
}

export class Plot {
  readonly #place: HTMLElement;
  readonly #look: Look;
  readonly #chart: IChartApi;
  readonly #prices: ISeriesApi<"Candlestick" | "Line">;
  readonly #volumes: ISeriesApi<"Histogram">;
  readonly #legend = h("div", { class: "legend" });
  readonly #signal: AbortSignal;
  // The library puts its marks on whole hours and days of UTC, so times are moved by the zone's offset.
  readonly #shift: number;
  #bars: Bar[] = [];
  #times: number[] = [];
  #gaps: Gap[] = [];
  #decimals = 0;
  #colours = { up: "", down: "" };
  #older: "maybe" | "coming" | "none" = "maybe";

  constructor(place: HTMLElement, look: Look, signal: AbortSignal) {
    [this.#place, this.#look, this.#signal, this.#shift] = [place, look, signal, look.zone.offsetMs];
    show(place, this.#legend);
    this.#chart = createChart(place, {
      autoSize: true,
      layout: { attributionLogo: false },
      crosshair: { mode: CrosshairMode.Normal },
      handleScroll: { vertTouchDrag: false },
      localization: { locale: "en", timeFormatter: (time: number) => this.#text(time) },
      timeScale: {
        timeVisible: look.step < 86_400_000,
        rightOffset: look.step ? 5 : 40,
        barSpacing: look.step ? 7 : 1,
        tickMarkFormatter: (time: number, kind: TickMarkType) => this.#mark(time, kind),
      },
    });
    this.#volumes = this.#chart.addSeries(HistogramSeries, {
      priceScaleId: "",
      lastValueVisible: false,
      priceLineVisible: false,
    });
    this.#volumes.priceScale().applyOptions({ scaleMargins: { top: 0.84, bottom: 0 } });
    this.#prices = look.step
      ? this.#chart.addSeries(CandlestickSeries, { borderVisible: false })
      : this.#chart.addSeries(LineSeries, { lineWidth: 1, lineType: LineType.WithSteps });
    this.#prices.priceScale().applyOptions({ scaleMargins: { top: 0.08, bottom: look.step ? 0.19 : 0.08 } });
    this.#prices.attachPrimitive(
      shading(
        () => this.#gaps,
        (time) => this.#x(time),
      ),
    );
    dress(this.#chart, signal, () => this.#paint());
    this.#chart.timeScale().subscribeVisibleLogicalRangeChange(() => void this.#reachBack());
    this.#chart.subscribeCrosshairMove(({ time }) => this.#describe(time as number | undefined));
    place.addEventListener("keydown", (event) => this.#onKey(event), { signal });
  }

  get first(): number | undefined {
    return this.#bars[0]?.time;
  }

  /** Take the newest bars. Older ones stay if they join on. */
  reset(bars: Bar[]) {
    const first = bars[0]?.time ?? 0;
    const joins = first <= (this.#bars.at(-1)?.time ?? 0) && bars.length > 0;
    this.#bars = [...(joins ? this.#bars.filter((bar) => bar.time < first) : []), ...bars];
    if (!joins) this.#older = "maybe";
    this.#redraw();
  }

  /** Take bars that are new or have changed. */
  merge(bars: Bar[]) {
    const last = this.#bars.at(-1)?.time ?? Infinity;
    const isLate = bars.some((bar) => bar.time < last);
    if (isLate || bars.some((bar) => emptyTimes(this.#gaps, this.#look.step, last, bar.time).length > 2)) {
      const merged = new Map([...this.#bars, ...bars].map((bar) => [bar.time, bar]));
      this.#bars = [...merged.values()].sort((a, b) => a.time - b.time);
      return this.#redraw();
    }
    for (const bar of bars) {
      if (bar.time === this.#bars.at(-1)?.time) this.#bars.pop();
      else this.#times.push(bar.time);
      this.#bars.push(bar);
      this.#prices.update(this.#price(bar));
      this.#volumes.update(this.#volume(bar));
    }
    const hidden = Math.floor(this.#chart.timeScale().getVisibleLogicalRange()?.from ?? Infinity) - 10 * NEAR_START;
    if (this.#bars.length > (hidden > LIVE_BARS_MAX / 4 ? LIVE_BARS_MAX : 1.2 * BARS_MAX)) {
      this.#bars.splice(0, this.#bars.length > BARS_MAX ? BARS_MAX / 4 : LIVE_BARS_MAX / 4);
      this.#older = "maybe";
      this.#redraw();
    }
    this.#settle(bars);
  }

  setGaps(gaps: Gap[]) {
    if (JSON.stringify(gaps) === JSON.stringify(this.#gaps)) return;
    this.#gaps = gaps;
    this.#redraw();
  }

  #redraw() {
    const [first, last] = [this.first ?? 0, this.#bars.at(-1)?.time ?? 0];
    const all = new Map<number, Bar | undefined>(
      emptyTimes(this.#gaps, this.#look.step, first, last).map((time) => [time, undefined]),
    );
    for (const bar of this.#bars) all.set(bar.time, bar);
    this.#times = [...all.keys()].sort((a, b) => a - b);
    const laid = <T>(draw: (bar: Bar) => T) =>
      this.#times.map((time) => {
        const bar = all.get(time);
        return bar ? draw(bar) : { time: this.#stamp(time) };
      });
    this.#prices.setData(laid((bar) => this.#price(bar)));
    this.#volumes.setData(laid((bar) => this.#volume(bar)));
    this.#settle(this.#bars.slice(-200));
  }

  #settle(newest: Bar[]) {
    const decimals = format.decimalsOf(newest.map((bar) => bar.close));
    if (decimals > this.#decimals) {
      this.#decimals = decimals;
      const formatter = (value: number) => format.price(value, decimals);
      this.#prices.applyOptions({
        priceFormat: { type: "custom", formatter, minMove: 10 ** -decimals, base: 10 ** decimals },
      });
    }
    this.#place.dataset.bars = `${this.#bars.length}`;
    if (!this.#place.matches(":hover")) this.#describe(undefined);
  }

  async #reachBack() {
    const [first, range] = [this.first, this.#chart.timeScale().getVisibleLogicalRange()];
    if (
      first === undefined ||
      !range ||
      range.from > NEAR_START ||
      this.#older !== "maybe" ||
      this.#bars.length > BARS_MAX
    )
      return;
    this.#older = "coming";
    try {
      const older = (await this.#look.older(first)).filter((bar) => bar.time < first);
      this.#older = older.length || first !== this.first ? "maybe" : "none";
      if (this.#signal.aborted || first !== this.first || !older.length) return;
      this.#bars = [...older, ...this.#bars];
      this.#redraw();
    } catch (error) {
      if (!this.#signal.aborted) this.#look.onError(error as Error);
      setTimeout(() => (this.#older = "maybe"), 2_000);
    }
  }

  #onKey(event: KeyboardEvent) {
    const scale = this.#chart.timeScale();
    const { from, to } = scale.getVisibleLogicalRange() ?? { from: 0, to: 0 };
    const part = (to - from) / 4;
    const move = {
      ArrowLeft: [-part, -part],
      ArrowRight: [part, part],
      "+": [part, 0],
      "=": [part, 0],
      "-": [-part, 0],
    }[event.key];
    if (move) scale.setVisibleLogicalRange({ from: from + (move[0] ?? 0), to: to + (move[1] ?? 0) });
    if (event.key === "End") scale.scrollToRealTime();
    if (move || event.key === "End") event.preventDefault();
  }

  #paint() {
    const [upColor, downColor] = [colour("up"), colour("down")];
    this.#colours = { up: colour("up-faint"), down: colour("down-faint") };
    this.#prices.applyOptions({
      upColor,
      downColor,
      wickUpColor: upColor,
      wickDownColor: downColor,
      color: colour("accent"),
    });
    this.#redraw();
  }

  #describe(stamp: number | undefined) {
    const bar = stamp === undefined ? this.#bars.at(-1) : this.#bars.findLast((one) => this.#stamp(one.time) === stamp);
    const price = (value: number) => format.price(value, this.#decimals);
    const prices =
      bar &&
      (this.#look.step ? `O ${price(bar.open)}  H ${price(bar.high)}  L ${price(bar.low)}  C ` : "") + price(bar.close);
    show(
      this.#legend,
      bar && `${this.#text(this.#stamp(bar.time))}  ${prices}${bar.volume ? `  V ${format.compact(bar.volume)}` : ""}`,
    );
  }

  /** A bar's slot stands for the time from its start to the next one's. */
  #x(time: number): number {
    const at = this.#times.findLastIndex((own) => own <= time);
    const [start = time, end = start + (this.#look.step || 1)] = [this.#times[at], this.#times[at + 1]];
    const scale = this.#chart.timeScale();
    const share = Math.min((time - start) / (this.#look.step || end - start), 1);
    return (scale.logicalToCoordinate(at as Logical) ?? 0) + (at < 0 ? 0.5 : share - 0.5) * scale.options().barSpacing;
  }

  #stamp = (time: number) => ((time + this.#shift) / 1_000) as UTCTimestamp;
  #text = (stamp: number) => {
    const time = Math.round(stamp * 1_000) - this.#shift;
    return this.#look.label?.(time) ?? this.#look.zone.text(time);
  };
  #price = (bar: Bar) => ({ ...(this.#look.step ? bar : { value: bar.close }), time: this.#stamp(bar.time) });
  #volume = ({ time, volume, open, close }: Bar) =>
    volume
      ? { time: this.#stamp(time), value: volume, color: this.#colours[close < open ? "down" : "up"] }
      : { time: this.#stamp(time) };

  #mark(stamp: number, kind: TickMarkType): string {
    if (kind >= TickMarkType.Time && !this.#look.label)
      return this.#text(stamp).slice(11, this.#look.step < 60_000 ? 19 : 16);
    // Across a change of clocks the first bar of a day is off by an hour, so its date is that of the mark.
    const text = this.#look.label ? this.#text(stamp) : new Date(stamp * 1_000).toISOString();
    return kind >= TickMarkType.DayOfMonth ? text.slice(5, 10) : text.slice(0, kind === TickMarkType.Year ? 4 : 7);
  }
}

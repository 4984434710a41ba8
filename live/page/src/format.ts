// Numbers and times, as people read them.

const DECIMALS_MAX = 14;
const UNITS = [
  [86_400_000, "d"],
  [3_600_000, "h"],
  [60_000, "min"],
  [1_000, "s"],
  [1, "ms"],
] as const;

export const count = (value: number) => Math.round(value).toLocaleString("en");

export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** Give the decimals that some prices need, with at most eight digits that count. */
export function decimalsOf(prices: Iterable<number | undefined>): number {
  let most = 2;
  for (const price of prices) {
    const [digits = "", power = "0"] = Number((price ?? 0).toPrecision(8))
      .toExponential()
      .split("e");
    most = Math.max(most, (digits.split(".")[1]?.length ?? 0) - Number(power));
  }
  return Math.min(most, DECIMALS_MAX);
}

const priceFormats = Array.from(
  { length: DECIMALS_MAX + 1 },
  (_, decimals) => new Intl.NumberFormat("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals }),
);

export function price(value: number | undefined, decimals = decimalsOf([value])): string {
  return value === undefined ? "–" : (priceFormats[decimals]?.format(value) ?? "");
}

export function change(now: number | undefined, before: number | null | undefined): [text: string, tone: string] {
  if (now === undefined || !before) return ["", ""];
  const percent = (100 * (now - before)) / Math.abs(before);
  return [`${percent < 0 ? "−" : "+"}${Math.abs(percent).toFixed(2)}%`, percent < 0 ? "down" : "up"];
}

export function duration(ms: number): string {
  const [size, name] = UNITS.find(([size]) => Math.abs(ms) >= (size > 1_000 ? 2 : 1) * size) ?? [1, "ms"];
  return `${(ms / size).toFixed(size > 1 && Math.abs(ms) < 10 * size ? 1 : 0)} ${name}`;
}

/** A time zone's way of writing instants. One that the browser does not know is UTC. */
export class Zone {
  readonly name: string;
  readonly #format: Intl.DateTimeFormat;

  constructor(timeZone = "UTC") {
    const make = (timeZone: string) =>
      new Intl.DateTimeFormat("sv", { timeZone, dateStyle: "short", timeStyle: "medium" });
    try {
      [this.#format, this.name] = [make(timeZone), timeZone];
    } catch {
      [this.#format, this.name] = [make("UTC"), "UTC"];
    }
  }

  /** As 2026-03-02 09:15:00. */
  text(ms: number): string {
    return this.#format.format(ms);
  }

  get offsetMs(): number {
    const now = Math.floor(Date.now() / 1_000) * 1_000;
    return Date.parse(`${this.text(now).replace(" ", "T")}Z`) - now;
  }
}

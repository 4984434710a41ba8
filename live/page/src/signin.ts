// Asks for a token. It is kept in this browser, and never enters the address.

import { token } from "./api.ts";
import { h, show } from "./dom.ts";

export function useToken(text?: string) {
  if (text) localStorage.setItem("token", text);
  else localStorage.removeItem("token");
  location.reload();
}

export function signIn(place: HTMLElement) {
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*tl_\\w+\\s*",
    title: "A token starts with tl_",
    autocomplete: "current-password",
    "aria-label": "Token",
  });
  const onsubmit = (event: SubmitEvent) => {
    event.preventDefault();
    useToken(input.value.trim());
  };
  show(
    place,
    h(
      "section",
      { class: "welcome" },
      h("h1", {}, "Sign in"),
      h(
        "p",
        { role: "status" },
        token ? "That token is not valid, or has been revoked." : "This daemon needs a token.",
      ),
      h("form", { onsubmit }, input, h("button", { type: "submit" }, "Sign in")),
      h("h2", {}, "Its operator makes one with"),
      h("pre", {}, "ticklane token create TENANT/PARTY\nticklane token create --admin"),
    ),
  );
  input.focus();
}

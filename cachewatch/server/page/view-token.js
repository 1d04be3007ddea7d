// Asks for a token. The field has no name and the policy allows no form to be sent, so it cannot reach an address.

import { h } from "./dom.js";

export function tokenForm(app) {
  const submit = (event) => {
    event.preventDefault();
    const field = event.target.querySelector("input");
    const token = field.value.trim();
    field.value = "";
    app.unlock(token);
  };
  return {
    title: "Token needed",
    content: h(
      "form.token.card",
      { onsubmit: submit },
      h("h1", "This daemon needs a token"),
      h("p.muted", "Use a line of its token_file. It is kept until you close this tab."),
      h("label", { for: "token" }, "Token"),
      h("input", {
        id: "token",
        type: "password",
        required: true,
        autocomplete: "off",
        "aria-describedby": "token-problem",
      }),
      h("p.problem", { id: "token-problem", role: "alert" }, app.tokenProblem),
      h("button.primary", { type: "submit" }, "Connect"),
    ),
  };
}

// Keeps a double click from sending a form twice, and lets the server recognise a form that Back has brought up again.
{
  const PAUSE = 8000; // A request that was stopped can be sent again after this many milliseconds.
  let sentAt = -PAUSE;
  addEventListener("pageshow", () => (sentAt = -PAUSE));

  const remember = (values) => history.replaceState({ ...history.state, ...values }, "");

  // Back fetches the page again and refills what was typed, so the form must keep the version that was typed over.
  const version = document.querySelector("[name=form_version]");
  const cameBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (version) {
    if (cameBack && history.state?.formVersion) version.value = history.state.formVersion;
    remember({ formVersion: version.value });
  }
  if (!cameBack && history.state?.firstToken) remember({ firstToken: null });

  // This listens on the window, so that a script that handles a form itself has had its turn.
  addEventListener("submit", (event) => {
    const form = event.target;
    const token = form.querySelector("[name=csrfmiddlewaretoken]");
    if (event.defaultPrevented || !token) return;
    if (performance.now() - sentAt < PAUSE) return event.preventDefault();
    sentAt = performance.now();
    const firstToken = history.state?.firstToken ?? token.value;
    remember({ firstToken });
    if (!form.elements.first_token) {
      form.append(Object.assign(document.createElement("input"), { type: "hidden", name: "first_token", value: firstToken }));
    }
  });
}

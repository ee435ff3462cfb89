// Makes the admin's "+" windows fill the form that opened them, and fits its pages to a narrow screen.
{
  // Django fills only a select. This adds a ticked box to a list of checkboxes.
  const fillSelect = window.dismissAddRelatedObjectPopup;
  window.dismissAddRelatedObjectPopup = (popup, id, label) => {
    const list = document.getElementById(popup.name.replace(/__\d+$/, ""));
    if (list?.matches("div")) {
      const box = Object.assign(document.createElement("input"), { type: "checkbox", value: id, checked: true });
      box.name = list.id.replace(/^id_/, "");
      list.appendChild(document.createElement("div")).appendChild(document.createElement("label")).append(box, ` ${label}`);
    }
    fillSelect(popup, id, label);
  };

  // A window that shows a secret fills the form at once, and stays open until the secret has been copied.
  const done = document.getElementById("close-popup");
  if (done) {
    opener?.dismissAddRelatedObjectPopup({ name: window.name, close() {} }, done.dataset.id, done.dataset.label);
    done.addEventListener("click", () => window.close());
  }

  const headings = [...document.querySelectorAll("#result_list thead .text")].map((each) => each.textContent.trim());
  for (const cell of document.querySelectorAll("#result_list td:not(.action-checkbox)")) {
    cell.dataset.heading = headings[cell.cellIndex];
  }

  // On a narrow screen the list of settings starts folded.
  if (matchMedia("(max-width: 900px)").matches) document.querySelector(".settings-menu")?.removeAttribute("open");
}

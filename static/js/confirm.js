// Asks before a form with `data-confirm` is sent, since a live update can move another row's button under the pointer.
document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

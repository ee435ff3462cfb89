// Copies a one-time secret, and keeps a reload or the Back button from asking for it again.
{
  const secret = document.getElementById("secret");
  const button = document.getElementById("copy-secret");

  // This page answered a POST. Once its entry in the history is replaced, a reload is a plain GET.
  history.replaceState(null, "", secret.dataset.back);
  addEventListener("pagehide", () => secret.closest("section").remove());

  secret.addEventListener("focus", () => secret.select());
  button.addEventListener("click", async () => {
    secret.select();
    let copied = true;
    try {
      await navigator.clipboard.writeText(secret.value);
    } catch {
      copied = document.execCommand("copy"); // A page served over plain HTTP has no `navigator.clipboard`.
    }
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
  });
}

// Takes the link's ticket out of the address and posts it. Without this, visitors paste the secret.
"use strict";

function signIn() {
  const ticket = location.hash.slice(1);
  if (!ticket) return;
  history.replaceState(null, "", location.pathname);
  const field = document.querySelector("[name=secret]");
  field.type = "hidden"; // So that no password manager offers to keep it.
  field.value = ticket;
  field.form.submit();
}

signIn();
// Opening the link in a tab that already shows this page loads nothing.
addEventListener("hashchange", signIn);

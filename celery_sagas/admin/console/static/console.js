// Every page works without this file. It adds the viewer's time zone, prompts and shortcuts.
"use strict";

const page = document.documentElement.dataset;
const localZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const hasZone = () => document.cookie.split("; ").some((item) => item.startsWith("sagas_zone="));

function showZone(zone) {
  document.cookie = `sagas_zone=${zone}; path=${page.root || "/"}; samesite=lax`;
  if (hasZone() && zone !== page.zone) location.replace(location.href.split("#")[0]);
}

if (!hasZone() && page.method === "GET") showZone(localZone);

document.addEventListener("DOMContentLoaded", () => {
  const toggle = document.querySelector("#zone");
  if (toggle && localZone !== "UTC" && page.method === "GET") {
    const other = page.zone === "UTC" ? localZone : "UTC";
    toggle.disabled = false;
    toggle.title = `Show times in ${other}`;
    toggle.addEventListener("click", () => showZone(other));
  }

  for (const part of document.querySelectorAll("[data-load]")) {
    fetch(part.dataset.load).then(async (answer) => {
      if (answer.ok && !answer.redirected) part.innerHTML = await answer.text();
    });
  }

  // A page that waits for a worker or an endpoint reloads once there is news.
  const watched = document.querySelector("[data-watch]");
  if (watched) {
    const polling = { headers: { "X-Polling": "1" } };
    const timer = setInterval(async () => {
      const fresh = new DOMParser().parseFromString(await (await fetch(location.href, polling)).text(), "text/html");
      if (fresh.querySelector("[data-watch]")?.dataset.watch === watched.dataset.watch) return;
      clearInterval(timer);
      location.reload();
    }, 1000);
  }

  if (document.querySelector("[data-working]")) work(document.querySelector("#go-on"));
});

// Each request changes a slice of a stored bulk change, and answers with its page.
async function work(form) {
  form.querySelector("#resume").hidden = true;
  const request = { method: "POST", body: new URLSearchParams(new FormData(form)) };
  try {
    for (;;) {
      const answer = await fetch(form.getAttribute("action"), request);
      if (!answer.ok) throw new Error(answer.statusText);
      const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
      const progress = fresh.querySelector("[data-working]");
      if (!progress) return location.replace(location.pathname);
      document.querySelector("#progress").replaceWith(progress);
    }
  } catch {
    document.querySelector("#progress h1").textContent = "Interrupted";
    document.querySelector("#progress p").textContent = "The server failed or did not answer. Reload this page to see how far it got.";
    history.replaceState(null, "", location.pathname);
    form.querySelector("#resume").hidden = false;
  }
}

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.select();
  }
});

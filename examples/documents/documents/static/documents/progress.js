const events = new EventSource(document.currentScript.dataset.events);
const part = (id) => document.getElementById(id);

const STAGES = {
  checking: "Checking the file",
  reading: "Waiting to be read",
  review: "Waiting for review",
  publishing: "Publishing",
};
const STATUSES = {
  pending: "Waiting for a worker",
  paused: "Paused",
  failed: "Something went wrong. An operator can try it again.",
  aborting: "Stopping",
  completed: "Published",
};

events.onmessage = (event) => {
  const { status, fields, progress, error, ready } = JSON.parse(event.data);
  const stage = status === "live" ? fields.stage : null;
  const read = stage === "reading" ? progress[0]?.meta : null;

  part("title").textContent = fields.title ?? "Document";
  part("state").textContent = read
    ? `Reading page ${read.page} of ${read.pages}`
    : (STAGES[stage] ?? STATUSES[status] ?? `Not published. ${error ?? ""}`);
  part("bar").hidden = !read;
  part("bar").value = read ? read.page / read.pages : 0;
  part("keywords").hidden = !fields.keywords?.length;
  part("keywords").textContent = `Keywords: ${fields.keywords?.join(", ")}`;
  part("approve").hidden = part("reject").hidden = stage !== "review";
  part("cancel").hidden = ready || status === "aborting";
  if (ready) events.close();
};

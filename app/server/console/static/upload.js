// The upload form, which the Library and the Jobs view take turns to hold.

import { upload } from "./api.js";
import { action, byId, element, size } from "./dom.js";
import { refreshNames } from "./names.js";
import { afterFile } from "./steps.js";

let onStored;

export function placeUpload(holder, stored = refreshNames) {
  holder.append(byId("upload"));
  onStored = stored;
}

byId("upload").onsubmit = action(byId("upload-error"), async () => {
  const [folder, bar] = [byId("folder").value.trim().replace(/\/+$/, ""), byId("upload-progress")];
  const [files, failures, replaces] = [[...byId("files").files], [], byId("replace").checked];
  byId("replace").checked = false;
  bar.hidden = false;
  for (const file of files) {
    try {
      const stored = await upload(folder ? `${folder}/${file.name}` : file.name, file, replaces, (share) => (bar.value = share));
      const steps = files.length === 1 ? afterFile(stored.name) : [];
      byId("uploaded").append(element("li", { class: "row" }, `Stored ${stored.name} (${size(stored.bytes)})`, ...steps));
    } catch (error) {
      failures.push(error.message.replace("add ?overwrite=true", "tick “Replace existing files”"));
    }
  }
  bar.hidden = true;
  if (failures.length) throw new Error(failures.join("\n"));
  byId("files").value = "";
  await onStored();
});

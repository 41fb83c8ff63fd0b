// What outlasts a reload. Text belongs to the tab. Images would not fit beside it, so they go to IndexedDB by name.
const VERSION = 1, IMAGE_DAYS = 7;

export function load(name, otherwise) {
  try {
    const { version, value } = JSON.parse(sessionStorage.getItem(`tandem.${name}`));
    return version === VERSION ? value : otherwise;
  } catch {
    return otherwise;
  }
}

// False when the browser has no room, or forbids storage.
export function save(name, value) {
  try {
    sessionStorage.setItem(`tandem.${name}`, JSON.stringify({ version: VERSION, value }));
    return true;
  } catch {
    return false;
  }
}

const settled = request => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const database = (async () => {
  const opening = indexedDB.open("tandem", VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  return settled(opening);
})();

const withImages = work => database
  .then(open => settled(work(open.transaction("images", "readwrite").objectStore("images"))))
  .catch(() => undefined);

// Names start with the time, so those of tabs closed long ago are a range.
export async function saveImage(url) {
  const name = `${Date.now()}-${Math.random()}`;
  await withImages(images => images.put(url, name));
  return name;
}

export const loadImage = name => withImages(images => images.get(name));
export const deleteImage = name => withImages(images => images.delete(name));
export const deleteOldImages = () => withImages(images => images.delete(IDBKeyRange.upperBound(`${Date.now() - IMAGE_DAYS * 864e5}`)));

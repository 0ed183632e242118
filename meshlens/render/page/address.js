// The reader's choices live in the address, so that a link or a reload shows the same thing.

const address = {
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key),

  set(changes) {
    const choices = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) value ? choices.set(key, value) : choices.delete(key);
    history.replaceState(null, "", `#${choices}`);
  },
};

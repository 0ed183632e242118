// The reader's choices live in the address, so that a link or a reload shows the same thing.

const address = {
  unmet: [], // a sentence for each choice in the address that this page cannot show

  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key),

  // Returns the value of `key` if it is one of `allowed`. `what` names it in the message if it is not.
  oneOf(key, allowed, what) {
    const value = this.get(key);
    // A + that was typed into the address, as in remat=attn+out, arrives as a space.
    const found = [value, value?.replaceAll(" ", "+")].find((spelling) => allowed.includes(spelling));
    if (!value || found) return found ?? null;
    this.unmet.push(`This page has no ${what} “${value}”, which the link names.`);
    return null;
  },

  set(changes) {
    const choices = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) value ? choices.set(key, value) : choices.delete(key);
    history.replaceState(null, "", `#${choices}`);
  },
};

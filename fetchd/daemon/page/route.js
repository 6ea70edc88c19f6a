// The address says which checkpoint is open, so Back, Forward, reload and a copied link all work.

export const openId = () => /^#(\w+)$/.exec(location.hash)?.[1] ?? null;

export const onNavigation = (listener) => addEventListener("popstate", listener);

export function close() {
  history.pushState(null, "", location.pathname + location.search);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** This is no navigation: it adds no step to Back, and tells no listener. */
export const replaceOpenId = (id) => history.replaceState(null, "", `#${id}`);

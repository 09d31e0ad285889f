// How long ago something was read.

/** Call the result for the milliseconds since. One clock stops while the computer sleeps, and the other can be set back. */
export function stopwatch() {
  const [wall, steady] = [Date.now(), performance.now()];
  return () => Math.max(Date.now() - wall, performance.now() - steady);
}

/** Call `draw` once a second while the page is seen, and before its first frame after it was not. */
export function whileSeen(draw) {
  const drawIfSeen = () => document.hidden || draw();
  setInterval(drawIfSeen, 1000);
  document.addEventListener("visibilitychange", drawIfSeen);
  addEventListener("pageshow", drawIfSeen);
}

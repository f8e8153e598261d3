// Keeps the end of a growing thread in sight, unless the reader has left it.

import { Button } from "../shared/components.js";
import { html, useLayoutEffect, useRef, useState } from "../shared/ui.js";

const NEAR_END = 40; // pixels

/** It goes back to the end whenever `turn` changes. */
export function Scroller({ turn, children }) {
  const [box, follows, top] = [useRef(), useRef(true), useRef(0)];
  const [isAway, setAway] = useState(false);
  const gap = () => box.current.scrollHeight - box.current.scrollTop - box.current.clientHeight;

  function settle() {
    if (follows.current) box.current.scrollTop = box.current.scrollHeight;
    top.current = box.current.scrollTop;
    setAway(gap() > NEAR_END);
  }
  function follow() {
    follows.current = true;
    settle();
  }
  function scrolled() {
    const moved = box.current.scrollTop - top.current;
    if (moved < 0 && gap() > 1) follows.current = false;
    if (moved > 0 && gap() < NEAR_END) follows.current = true;
    top.current = box.current.scrollTop;
    setAway(!follows.current && gap() > NEAR_END);
  }
  function clicked({ target }) {
    // What the reader unfolds in a finished answer stays where it is.
    if (target.closest("[aria-busy=false] summary")) follows.current = false;
  }
  useLayoutEffect(() => {
    const observer = new ResizeObserver(settle);
    [box.current, box.current.firstChild].forEach((element) => observer.observe(element));
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(follow, [turn]);
  return html`
    <div class="scroller">
      <div ref=${box} id="messages" role="log" aria-label="Messages" tabindex="0" onScroll=${scrolled} onClick=${clicked}>
        <div>${children}</div>
      </div>
      ${isAway && html`<${Button} icon="arrow-down" label="Go to the end" onClick=${() => (follow(), box.current.focus())} />`}
    </div>`;
}

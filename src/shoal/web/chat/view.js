import { Page } from "../shared/components.js";
import { html } from "../shared/ui.js";

export const Chat = ({ state, isActive, rest }) => html`<${Page} title="Chat" />`;

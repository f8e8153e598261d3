import { Page } from "../shared/components.js";
import { html } from "../shared/ui.js";

export const Models = ({ state, isActive, rest }) => html`<${Page} title="Models" />`;

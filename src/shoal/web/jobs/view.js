import { Page } from "../shared/components.js";
import { html } from "../shared/ui.js";

export const Jobs = ({ state, isActive, rest }) => html`<${Page} title="Jobs" />`;

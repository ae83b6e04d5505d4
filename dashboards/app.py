"""The script that Streamlit runs, and the list of pages. A script cannot use relative imports."""

import importlib

import streamlit as st

PAGES = {
    "floor": ("Floor", "factory"),
    "live": ("Live cell", "sensors"),
    "shift": ("Shift", "schedule"),
    "incidents": ("Incidents", "report"),
    "accuracy": ("Accuracy", "target"),
    "convergence": ("Convergence", "timeline"),
}

modules = {name: importlib.import_module(f"cobotstream.dashboards.{name}") for name in ("frame", *PAGES)}
st.set_page_config(page_title="cobotstream", page_icon="🦾", layout="wide")
st.html(modules["frame"].STYLE)
for choice in {"cell", "period"} & set(st.session_state):  # Streamlit would forget those on another page
    st.session_state[choice] = st.session_state[choice]
st.session_state["pages"] = pages = {
    name: st.Page(
        modules["frame"].explaining(modules[name].page), title=title, icon=f":material/{icon}:", url_path=name
    )
    for name, (title, icon) in PAGES.items()
}
st.navigation(list(pages.values()), position="top").run()

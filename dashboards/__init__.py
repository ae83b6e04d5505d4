"""Streamlit pages over the archive."""

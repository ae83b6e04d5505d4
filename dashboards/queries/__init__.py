"""The named queries behind the pages. All arithmetic is here, and nothing here knows of Streamlit."""

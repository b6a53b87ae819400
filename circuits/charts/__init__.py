"""Tables in, Altair charts out. No Streamlit, so they display in a notebook too."""

"""Readers for users' data: directories, tables of labels, Parquet files and the Hugging Face Hub."""

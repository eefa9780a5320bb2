"""Extracts the content of documents, for file checks, the judge, previews, diffs and `proctor profile`.

extraction  The entry point, and the pool of worker processes
worker      The process that parses a document, under limits of CPU time and memory
readers     Convert each format to HTML
workbooks   Reads the cells of a workbook
archives    Opens a ZIP archive under a size limit
markup      Converts that HTML to plain text, and to a tree of allowed elements
unpacking   Recognizes and unpacks archives and compressed files
secret_scan Finds secrets in the compressed parts of a document or an archive
"""

"""`proctor profile`: summarizes an expected artifact, so that a verifier's thresholds come from real data.

artifact     The entry point, and the profiles of JSON, YAML, text and binary files
tables       The profiles of CSV files and workbooks
value_stats  Statistics of one column or JSON path
formatting   The human-readable output
"""

#!/bin/bash
cat /oracle/slugify.py > slugify.py

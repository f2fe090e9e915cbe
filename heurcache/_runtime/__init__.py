"""What any program needs: files, text, threads and processes."""

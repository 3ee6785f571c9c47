"""The methods: `Part`, how parts combine, and a file or folder for each method."""

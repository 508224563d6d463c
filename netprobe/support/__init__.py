"""Small tools that both packages use: errors, files, the terminal, secrets and waiting."""

"""What every other package needs: errors, files, random numbers, devices and the console."""

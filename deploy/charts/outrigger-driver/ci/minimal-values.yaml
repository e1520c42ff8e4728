# The least that installs a driver.
outrigger:
  driverName: disk.example.com
driver:
  image: example/disk-driver:1.0
storageClasses:
  - name: disk

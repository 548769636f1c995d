"""What TFLite-Micro computes, in the device's ops. The quantiser, the importer and the exporters all rest on it."""

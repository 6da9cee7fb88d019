"""Running a model: users' arrays on their way in, programs on a device, and MPI ranks."""

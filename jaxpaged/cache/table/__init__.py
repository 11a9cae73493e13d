"""The page table, which lives on the device and is the only allocator."""

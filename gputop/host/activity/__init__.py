"""What a job does on the host: the CPU time of its threads and workers, its cores, and what it reads and writes."""

from jaxopt_ext._upkeep.rows import renew_rows as renew_rows  # noqa: F401 FORWARD

"""Named structures, which may overlap, and the files that hold them."""

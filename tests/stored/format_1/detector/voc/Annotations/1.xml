<annotation><size><width>32</width><height>32</height></size><object><name>blue</name><bndbox><xmin>6</xmin><ymin>10</ymin><xmax>19</xmax><ymax>23</ymax></bndbox></object></annotation>
